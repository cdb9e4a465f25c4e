import * as api from "../api.js";
import { quoted } from "../format.js";
import { ask } from "../widgets/dialog.js";

export const switchProtection = ({ name, protected_from_deletion: isProtected }) =>
  ask({
    title: `${isProtected ? "Lift the protection of" : "Protect"} virtual host ${quoted(name)}?`,
    explanation: "A protected virtual host cannot be deleted. Its queues and exchanges still can.",
    verb: isProtected ? "Lift protection" : "Protect",
    danger: isProtected,
    async submit() {
      await api.request(isProtected ? "DELETE" : "POST", api.path`vhosts/${name}/deletion/protection`);
      return `Virtual host ${quoted(name)} is ${isProtected ? "no longer " : ""}protected from deletion.`;
    },
  });
