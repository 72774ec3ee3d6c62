// Helpers for plain values: ids, comparison, and numbers that users type.

/** 16 random hexadecimal digits. */
export function generateId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function isDeepEqual(a, b) {
  if (a === null || b === null || typeof a !== "object" || typeof b !== "object") return a === b;
  const keys = Object.keys(a);
  return keys.length === Object.keys(b).length && keys.every((key) => isDeepEqual(a[key], b[key]));
}

/** Parse "0.25", "0,25", "1/4", "2x", "25%" or the time "1:23.5". Anything else is NaN. */
export function parseNumber(text) {
  // A comma before exactly three digits separates thousands, unless the number starts with 0.
  const compact = text
    .replace(/\s/g, "")
    .replace(/^([1-9]\d*),(\d{3})\b/, "$1$2")
    .replaceAll(",", ".");
  const match = /^(?:(\d+):)?(\d+\.?\d*|\.\d+)(?:\/(\d+\.?\d*))?([x×%]?)$/i.exec(compact);
  if (!match) return Number.NaN;
  const [, minutes = 0, numerator, denominator = 1, unit] = match;
  return (60 * minutes + numerator / denominator) / (unit === "%" ? 100 : 1);
}
