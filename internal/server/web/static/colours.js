// This shows the colours that a program asks a terminal for. All else stays text.

const sequence = /\x1b\[([0-9;]*)m/;

/**
 * @typedef {object} Style
 * @property {number} [colour] One of the terminal's eight.
 * @property {boolean} [bold]
 */

/**
 * Returns the style after one sequence. Backgrounds, and colours beyond the first sixteen, could be hard to read on the page.
 * @param {Style} style
 * @param {number[]} codes
 * @returns {Style}
 */
function applyCodes(style, codes) {
  for (let i = 0; i < codes.length; i++) {
    const code = codes[i];
    if (code === 0) style = {};
    if (code === 1 || code === 22) style = { ...style, bold: code === 1 };
    if (code === 39) style = { bold: style.bold };
    if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) style = { ...style, colour: code % 10 };
    if (code !== 38 && code !== 48) continue;

    // Either an index follows, or red, green and blue.
    const isIndex = codes[i + 1] === 5;
    if (code === 38) style = { ...style, colour: isIndex && codes[i + 2] < 16 ? codes[i + 2] % 8 : undefined };
    i += isIndex ? 2 : 4;
  }
  return style;
}

/**
 * Returns a line as text, and as spans where it has a style.
 * @param {string} line
 * @returns {(string | HTMLElement)[]}
 */
export function withColours(line) {
  /** @type {(string | HTMLElement)[]} */
  const parts = [];
  /** @type {Style} */
  let style = {};
  for (const [i, piece] of line.split(sequence).entries()) {
    if (i % 2 === 1) {
      style = applyCodes(style, piece.split(";").map(Number));
    } else if (style.colour === undefined && !style.bold) {
      parts.push(piece);
    } else if (piece) {
      const span = document.createElement("span");
      span.textContent = piece;
      span.classList.toggle("bold", style.bold === true);
      if (style.colour !== undefined) span.classList.add(`colour${style.colour}`);
      parts.push(span);
    }
  }
  return parts;
}
