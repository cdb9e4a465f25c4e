import { go } from "../address.js";
import * as api from "../api.js";
import { quoted } from "../format.js";
import { confirm } from "../widgets/dialog.js";
import { text } from "../widgets/fields.js";

export const closeConnection = ({ name, user }) =>
  confirm({
    title: "Close this connection?",
    explanation: `${name}, of user ${quoted(user)}. Its unacknowledged messages go back to their queues, and its exclusive queues are deleted.`,
    verb: "Close connection",
    fields: [
      text("reason", "Reason", { value: "Closed from the console", hint: "The client is told this." }),
    ],
    async submit({ reason }) {
      // fetch sends each character of a header as one byte.
      const asBytes = String.fromCharCode(...new TextEncoder().encode(reason));
      await api.request("DELETE", api.path`connections/${name}`, undefined, { "X-Reason": asBytes });
      go("#/connections");
      return "Closed the connection.";
    },
  });
