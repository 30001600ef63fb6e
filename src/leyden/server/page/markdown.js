// Markdown as elements. marked only splits the text into tokens: no HTML is ever made or parsed from them.

import { copyButton, element } from "./dom.js";
import { lexer } from "./marked.esm.js";

const TAGS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", "#39": "'", nbsp: "\u00a0" };
const FIRST_HEADING = 3; // the page has the levels above

export function markdown(text) {
  try {
    return nodes(lexer(text, { gfm: true, breaks: true }));
  } catch {
    // Nesting can be deeper than the stack.
    return [element("p", { className: "literal" }, text)];
  }
}

function nodes(tokens) {
  return tokens.flatMap(node);
}

function node(token) {
  if (Object.hasOwn(TAGS, token.type)) return element(TAGS[token.type], {}, nodes(token.tokens));
  switch (token.type) {
    case "text":
      return token.tokens ? nodes(token.tokens) : withoutEntities(token.text);
    case "escape":
      return token.text;
    case "heading":
      return element(`h${Math.min(6, token.depth + FIRST_HEADING - 1)}`, {}, nodes(token.tokens));
    case "code":
      return codeBlock(token);
    case "codespan":
      return element("code", {}, token.text);
    case "list":
      return list(token);
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "table":
      return table(token);
    case "link":
      return link(token, nodes(token.tokens));
    case "image":
      // Loading it would tell its host whatever the model has put into the address.
      return link(token, [`[image: ${token.text || token.href}]`]);
    case "br":
    case "hr":
      return element(token.type);
    case "space":
    case "def":
      return [];
    default:
      return element(token.block ? "p" : "span", { className: "literal" }, token.raw);
  }
}

function withoutEntities(text) {
  return text.replace(/&(amp|lt|gt|quot|apos|#39|nbsp);/g, (_, name) => ENTITIES[name]);
}

function codeBlock(token) {
  const language = element("span", { className: "quiet" }, (token.lang ?? "").split(/\s/)[0]);
  const caption = element("figcaption", {}, language, copyButton(token.text));
  const code = element("pre", { tabIndex: 0 }, element("code", {}, token.text));
  return element("figure", { className: "code" }, caption, code);
}

function list(token) {
  const items = token.items.map((item) => element("li", {}, nodes(item.tokens)));
  return token.ordered ? element("ol", { start: token.start }, items) : element("ul", {}, items);
}

function table(token) {
  const row = (cells, tag) =>
    element("tr", {}, cells.map((cell) => element(tag, { className: cell.align ?? "" }, nodes(cell.tokens))));
  const head = element("thead", {}, row(token.header, "th"));
  const body = element("tbody", {}, token.rows.map((cells) => row(cells, "td")));
  return element("div", { className: "table" }, element("table", {}, head, body));
}

function link(token, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(token.href)) return token.raw;
  return element("a", { href: token.href, title: token.href, target: "_blank", rel: "noopener noreferrer" }, children);
}
