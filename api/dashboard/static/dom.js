// Builds elements. Strings always become text nodes, so nothing from a user or a model is read as markup.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

// html("a.button", { href }, "text"); the attributes may be left out.
export function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return build(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Replaces only what changed, so that a refresh keeps the focus, the selection and a click in progress.
export function update(parent, ...children) {
  const wanted = present(children);
  const shown = [...parent.childNodes];
  if (wanted.length !== shown.length) return parent.replaceChildren(...wanted);
  wanted.forEach((next, place) => {
    const node = shown[place];
    if (next instanceof HTMLButtonElement) {
      if (node.nodeName !== next.nodeName || node.textContent !== next.textContent) node.replaceWith(next);
      else node.onclick = next.onclick;
    } else if (!node.cloneNode().isEqualNode(next.cloneNode())) node.replaceWith(next);
    else if (next instanceof Element) update(node, ...next.childNodes);
  });
}

export const card = (title, note, ...children) =>
  html("section.card", html("div.row.apart", html("h2", title), note && html("small", note)), children);

export const badge = (tone, text) => html(`span.badge.${tone}`, text);

export const empty = (...text) => html("p.empty", text);

export const waiting = (...text) => html("p.waiting", { role: "status" }, text);

// Pairs of a label and a value; those without a value are left out.
export const list = (style, pairs) =>
  html(
    `dl.${style}`,
    pairs
      .filter(([, value]) => value != null)
      .map(([label, value]) => [html("dt", label), html("dd", value)])
      .map((pair) => (style === "figures" ? html("div", pair) : pair)),
  );

export const table = (style, headers, rows) =>
  html(
    `table.${style}`,
    html(
      "thead",
      html(
        "tr",
        headers.map((header) => html("th", header)),
      ),
    ),
    html(
      "tbody",
      rows.map((cells) =>
        html(
          "tr",
          cells.map((cell, at) =>
            html("td", { "data-label": typeof headers[at] === "string" && headers[at] }, cell),
          ),
        ),
      ),
    ),
  );
