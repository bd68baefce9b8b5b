// Draws a model's Markdown. Nothing in it can run, or make the browser fetch anything.
//
// markdown-it escapes all HTML, and its output then passes DOMPurify's short list of what may stay.

import { arrange, element, setText } from "../dom.js";
import DOMPurify from "../vendor/dompurify/purify.es.mjs";
import MarkdownIt from "../vendor/markdown-it/markdown-it.esm.min.mjs";
import { copyButton } from "./clipboard.js";

const LONGEST_HIGHLIGHTED = 10_000;
const DEEPEST = 40;
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;

DOMPurify.setConfig({
  ALLOWED_TAGS:
    "a blockquote br code em h3 hr li ol p pre s span strong table tbody td th thead tr ul".split(
      " ",
    ),
  ALLOWED_ATTR: ["class", "href", "start"],
  ADD_URI_SAFE_ATTR: ["start"],
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  ALLOWED_URI_REGEXP: SAFE_LINK,
  RETURN_DOM_FRAGMENT: true,
});

const parser = new MarkdownIt({ breaks: true, linkify: true });
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false });
parser.validateLink = (url) => SAFE_LINK.test(url);

// An image would be fetched, and its address could carry the chat away. It becomes a link.
parser.renderer.rules.image = (tokens, index) => {
  const { escapeHtml } = parser.utils;
  const [url, words] = [tokens[index].attrGet("src"), tokens[index].content];
  return `<a href="${escapeHtml(url)}">Image: ${escapeHtml(words || url)}</a>`;
};

// All that the model wrote is sent back to it, so Markdown may hide none of it. It would hide
// the definitions of links, text past markdown-it's limit of nesting, and a row's spare cells.
parser.disable("reference");

parser.block.ruler.before("table", "deep", (state, line) => {
  if (state.level < DEEPEST) return false;
  state.push("code_block", "code", 0).content = state.getLines(line, line + 1, state.blkIndent, true);
  state.line = line + 1;
  return true;
});

parser.core.ruler.before("inline", "spare cells", ({ src, tokens }) => {
  let lines, rest, cell;
  for (const token of tokens) {
    if (token.type === "tr_open") {
      rest = (lines ??= src.split("\n"))[token.map[0]].replaceAll("\\|", "|");
    } else if (token.type === "inline" && rest !== undefined) {
      cell = token;
      rest = rest.slice(rest.indexOf(cell.content) + cell.content.length);
    } else if (token.type === "tr_close") {
      if (/[^\s|]/.test(rest)) cell.content += rest.trimEnd().replace(/\|$/, "");
      rest = undefined;
    }
  }
});

// Headings rank below the page's own, and the policy allows no `style` attribute.
parser.core.ruler.push("classes", ({ tokens }) => {
  for (const token of tokens) {
    if (token.type === "heading_open") token.attrSet("class", token.tag);
    if (token.type.startsWith("heading_")) token.tag = "h3";
    const alignment = token.attrGet("style")?.split(":")[1];
    if (alignment) token.attrs = [["class", alignment]];
  }
});

export class Markdown {
  node = element("div", { className: "markdown" });
  /** Each has its `node`, and what that was made from. */
  #blocks = [];
  /** How many blocks, and how much text, more text is unlikely to change. */
  #settled = { blocks: 0, length: 0 };
  #shown = null;

  /** While the text is `growing`, only its last blocks are read again. */
  show(text, growing) {
    if (!growing && text === this.#shown) return;
    this.#shown = growing ? null : text;
    if (!growing) this.#settled = { blocks: 0, length: 0 };
    const { blocks: kept, length } = this.#settled;
    const tail = text.slice(length);
    const groups = blocksOf(parser.parse(tail, {}));
    const fresh = groups.map((tokens, index) => {
      const complete = !growing || index < groups.length - 1;
      return blockFor(tokens, this.#blocks[kept + index], complete);
    });
    this.#blocks = [...this.#blocks.slice(0, kept), ...fresh];
    arrange(
      this.node,
      this.#blocks.map(({ node }) => node),
    );

    // The last block may yet turn out to be part of the one before it, as in a list.
    if (groups.length < 3) return;
    const lines = tail.split(/(?<=\n|\r(?!\n))/, groups.at(-2)[0].map[0]);
    this.#settled = { blocks: kept + groups.length - 2, length: length + lines.join("").length };
  }
}

/** The tokens of each outermost block. */
function blocksOf(tokens) {
  const blocks = [];
  for (const token of tokens) {
    if (token.level === tokens[0].level && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks;
}

function blockFor(tokens, old, complete) {
  const [{ type, info, content }] = tokens;
  if (type === "fence") {
    // The frame stays while the code grows, so that its button can be pressed.
    const node = old?.info === info ? old.node : codeBlock(info);
    setText(node.querySelector("code"), content);
    if (complete) highlight(node.querySelector("code"), info.trim().split(/\s/)[0]);
    return { info, node };
  }
  if (type.endsWith("_list_open")) return listFor(tokens, old, complete);
  const html = parser.renderer.render(tokens, parser.options, {});
  if (old?.html === html && old.complete === complete) return old;
  const fragment = DOMPurify.sanitize(html);
  finish(fragment, complete);
  return { html, complete, node: fragment.firstElementChild ?? new Text() };
}

/** A whole answer can be one list, so its items are blocks too. */
function listFor(tokens, old, complete) {
  const [opening] = tokens;
  const known = old?.items && old.node.localName === opening.tag ? old : null;
  const node = known?.node ?? element(opening.tag, {});
  if (opening.tag === "ol") node.start = opening.attrGet("start") ?? 1;
  const items = blocksOf(tokens.slice(1, -1)).map((item, index, all) =>
    blockFor(item, known?.items[index], complete || index < all.length - 1),
  );
  arrange(
    node,
    items.map((item) => item.node),
  );
  return { node, items };
}

function finish(fragment, complete) {
  for (const link of fragment.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const table of fragment.querySelectorAll("table")) table.tabIndex = 0;
  for (const code of fragment.querySelectorAll("pre > code")) {
    const language = code.className.replace("language-", "");
    const block = codeBlock(language, code.textContent);
    code.parentElement.replaceWith(block);
    if (complete) highlight(block.querySelector("code"), language);
  }
}

function codeBlock(title, text = "") {
  const code = element("code", {}, text);
  const copy = copyButton("Copy code", () => code.textContent.replace(/\n$/, ""));
  const bar = element("div", {}, element("span", {}, title), copy);
  return element("div", { className: "code" }, bar, element("pre", { tabIndex: 0 }, code));
}

let highlighter = null;

/** Colours code once it comes into view: a long chat has far more than is ever looked at. */
const inView = new IntersectionObserver(async (entries) => {
  for (const { target: code, isIntersecting } of entries) {
    if (isIntersecting || !code.isConnected) inView.unobserve(code);
    if (!isIntersecting) continue;
    highlighter ??= import("../vendor/highlight/highlight.min.js").catch(() => ({}));
    const { default: hljs } = await highlighter;
    const { language } = code.dataset;
    if (!hljs?.getLanguage(language) || code.children.length) continue;
    const { value } = hljs.highlight(code.textContent, { language, ignoreIllegals: true });
    code.replaceChildren(DOMPurify.sanitize(`<span>${value}</span>`));
  }
});

function highlight(code, language) {
  if (!language || code.children.length || code.textContent.length > LONGEST_HIGHLIGHTED) return;
  code.dataset.language = language;
  inView.observe(code);
}
