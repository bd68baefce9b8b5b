// The sampling settings. A chat keeps them as they were typed, under the API's names.

export const SAMPLING = {
  temperature: { label: "Temperature" },
  top_p: { label: "Top p" },
  top_k: { label: "Top k", whole: true },
  min_p: { label: "Min p" },
  repetition_penalty: { label: "Repetition penalty" },
  max_tokens: { label: "Max tokens", whole: true },
  seed: { label: "Seed", whole: true, placeholder: "random" },
};

/** Throws a failure of the API's shape for what is no number. The server checks the ranges. */
export function samplingOf(settings) {
  const sampling = {};
  for (const [param, { whole }] of Object.entries(SAMPLING)) {
    const typed = settings[param]?.trim();
    if (!typed) continue;
    // Many keyboards for numbers have a decimal comma. In a whole number it would be ambiguous.
    const number = Number(whole ? typed : typed.replace(",", "."));
    if (!(whole ? Number.isSafeInteger(number) : Number.isFinite(number))) {
      const kind = whole ? "a whole number of up to 15 digits, with no separators" : "a number";
      throw Object.assign(new Error(`${param} must be ${kind}.`), { param });
    }
    sampling[param] = number;
  }
  return sampling;
}
