// JSON whose 64-bit integers survive being shown and sent back: a double would round them.
function keepLongIntegers(_key, value, context) {
  const wouldRound = Number.isInteger(value) && !Number.isSafeInteger(value);
  return wouldRound && context?.source ? JSON.rawJSON(context.source) : value;
}

export const parseJson = (text) => JSON.parse(text, /\d{16}/.test(text) ? keepLongIntegers : undefined);
export const isNumber = (value) => typeof value === "number" || Boolean(JSON.isRawJSON?.(value));
