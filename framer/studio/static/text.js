// Formatting of user-facing text.

export const pluralize = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const formatList = (items) => new Intl.ListFormat("en").format(items);
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const ensurePeriod = (text) => (/[.?!…]$/.test(text) ? text : `${text}.`);
export const formatError = (error) => ensurePeriod(capitalize(error.message));
