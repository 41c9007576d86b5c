- op: generate
  model: chat
  template: "{question}\nThink step by step, and end with the number."
  output: solution
  params: {n: 8, temperature: 0.8, max_tokens: 160}
- {op: extract, column: solution, pattern: '-?\d+(?:[,.]\d+)*', output: guess}
- {op: vote, column: guess, output: agreement}
- {op: extract, column: answer, pattern: '#### (.+)', output: truth}
