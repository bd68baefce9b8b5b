// Small values that last as long as the tab or, where storage is denied or full, as the page.

const unkept = new Map();

export function recall(name) {
  if (unkept.has(name)) return unkept.get(name);
  try {
    return JSON.parse(sessionStorage.getItem(`shunter.${name}`));
  } catch {
    return null;
  }
}

/** Returns whether the value will outlast the page. */
export function remember(name, value) {
  try {
    sessionStorage.setItem(`shunter.${name}`, JSON.stringify(value));
    unkept.delete(name);
    return true;
  } catch {
    unkept.set(name, value);
    return false;
  }
}
