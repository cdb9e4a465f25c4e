// Starts the console, and switches between the login screen and the pages.
import * as api from "./api.js";
import { applyTheme } from "./frame.js";
import { startLive, stopLive } from "./live.js";
import { showLogin } from "./login.js";
import { loadSession, session } from "./session.js";

async function enter() {
  await loadSession();
  startLive();
}

addEventListener(api.SESSION_ENDED, () => {
  if (!session.user) return;
  session.user = null;
  stopLive();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  showLogin(enter, { hint: "Your session has ended." });
});

applyTheme();
enter().catch((error) => showLogin(enter, { problem: error.status === 401 ? "" : error.message }));
