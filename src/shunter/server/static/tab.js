// Small values that last as long as the tab. A framed page may be denied storage, and then forgets.

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`shunter.${name}`));
  } catch {
    return null;
  }
}

/** Returns whether the value was kept. */
export function remember(name, value) {
  try {
    sessionStorage.setItem(`shunter.${name}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
