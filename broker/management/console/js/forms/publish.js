import * as api from "../api.js";
import { quoted } from "../format.js";
import { ask } from "../widgets/dialog.js";
import { checkbox, longText, pairList, sideBySide, text } from "../widgets/fields.js";
import { exchangeLabel } from "../widgets/links.js";
import { HEADERS, PROPERTIES } from "./known-keys.js";

const [TRANSIENT, PERSISTENT] = [1, 2];

const publish = (title, { vhost, name, type }, fixedKey) =>
  ask({
    title,
    verb: "Publish",
    fields: [
      fixedKey === undefined && text("key", "Routing key"),
      longText("payload", "Body"),
      sideBySide(
        checkbox("persistent", "Persistent", { value: true }),
        checkbox("base64", "The body is in base64"),
      ),
      pairList("headers", "Headers", "header", { known: HEADERS }),
      pairList("properties", "Properties", "property", { known: PROPERTIES }),
    ],
    async submit({ key = fixedKey, payload, base64, persistent, headers, properties }) {
      const { routed } = await api.post(`${api.exchangePath(vhost, name)}/publish`, {
        routing_key: key,
        payload,
        payload_encoding: base64 ? "base64" : "string",
        properties: { delivery_mode: persistent ? PERSISTENT : TRANSIENT, headers, ...properties },
      });
      // A delayed exchange routes later.
      if (!routed && type !== "x-delayed-message")
        throw new Error("No queue took the message, so it was dropped.");
      return "Published the message.";
    },
  });

export const publishToExchange = (exchange) =>
  publish(`Publish to ${quoted(exchangeLabel(exchange.name))}`, exchange);

export const publishToQueue = ({ vhost, name }) =>
  publish(`Publish to ${quoted(name)}`, { vhost, name: "" }, name);
