// Lets a form or a control ask for fresh data, without knowing which page is open.
export const REFRESH = "refresh";

export const refresh = () => dispatchEvent(new Event(REFRESH));
