// Lay tokens over a reply's text. The server decodes each token alone, so part of a character
// arrives as U+FFFD, a leading space may be lost, and the chat template's tokens are among them.

export const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

/** `{text, value}` pieces that join to exactly `text`. Text with no token has the value NaN. */
export function align(text, tokens, values) {
  const pieces = [];
  let cursor = 0;
  let partial = []; // the indices of a run of tokens that split characters
  const take = (end, indices) => {
    if (end > cursor) {
      pieces.push({ text: text.slice(cursor, end), value: mean(indices.map((i) => values[i])) });
    }
    cursor = end;
  };
  tokens.forEach((token, index) => {
    if (token.includes("\uFFFD")) {
      partial.push(index);
      return;
    }
    const least = partial.map((i) => tokens[i]).join("").replace(/\uFFFD+/g, "?").length;
    const start = text.indexOf(token, cursor + least);
    if (start < 0 || (!partial.length && text.slice(cursor, start).trim())) return;
    if (partial.length) take(start, partial);
    take(start + token.length, [index]);
    partial = [];
  });
  take(text.length, partial);
  return pieces;
}
