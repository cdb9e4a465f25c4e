// The keys that forms suggest, with their types. Any other key can be typed in.
const QUEUE_POLICY_KEYS = {
  "message-ttl": "number",
  expires: "number",
  "max-length": "number",
  "max-length-bytes": "number",
  overflow: "text",
  "dead-letter-exchange": "text",
  "dead-letter-routing-key": "text",
  "dead-letter-strategy": "text",
  "delivery-limit": "number",
  "consumer-timeout": "number",
  "queue-mode": "text",
  "message-deduplication": "boolean",
};

export const QUEUE_ARGUMENTS = {
  ...Object.fromEntries(Object.entries(QUEUE_POLICY_KEYS).map(([key, type]) => [`x-${key}`, type])),
  "x-max-priority": "number",
  "x-single-active-consumer": "boolean",
};
export const EXCHANGE_ARGUMENTS = { "alternate-exchange": "text", "x-delayed-type": "text" };
export const BINDING_ARGUMENTS = { "x-match": "text" };
export const POLICY_KEYS = { ...QUEUE_POLICY_KEYS, "alternate-exchange": "text" };
export const HEADERS = { "x-delay": "number", CC: "json", BCC: "json" };
export const PROPERTIES = {
  content_type: "text",
  content_encoding: "text",
  priority: "number",
  correlation_id: "text",
  reply_to: "text",
  expiration: "text",
  message_id: "text",
  timestamp: "number",
  type: "text",
  user_id: "text",
  app_id: "text",
};
