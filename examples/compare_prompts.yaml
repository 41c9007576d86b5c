- {op: generate, model: chat, template: "{prompt}", output: plain}
- {op: generate, model: chat, template: "Answer as a patient teacher would.\n{prompt}", output: patient}
- op: decide
  model: chat
  state: "Question: {prompt}\n\nFirst answer: {plain}\n\nSecond answer: {patient}"
  questions:
    better:
      type: choice
      instructions: Which answer is better?
      criteria: {plain: The first answer, patient: The second answer}
