import { go, link } from "../address.js";
import * as api from "../api.js";
import { quoted } from "../format.js";
import { session } from "../session.js";
import { ask, confirm } from "../widgets/dialog.js";
import { checkbox, commaList, sideBySide, text } from "../widgets/fields.js";

const TAGS = {
  management: "Uses the console for their own virtual hosts.",
  policymaker: "Also sets policies in them.",
  monitoring: "Also sees nodes, every connection, and the totals of every virtual host.",
  administrator: "Does everything.",
};

const passwordFields = (hint) =>
  sideBySide(
    text("password", "Password", { type: "password", autocomplete: "new-password", hint }),
    text("again", "Once more", { type: "password", autocomplete: "new-password" }),
  );

const tagFields = (tags = []) => [
  ...Object.entries(TAGS).map(([tag, hint]) => checkbox(tag, tag, { value: tags.includes(tag), hint })),
  text("others", "Other tags", { value: tags.filter((tag) => !Object.hasOwn(TAGS, tag)).join(", ") }),
];

/** `withoutPassword` is sent when the password is left empty. */
function userBody(values, withoutPassword) {
  if (values.password !== values.again) throw new Error("The two passwords differ.");
  const tags = [...Object.keys(TAGS).filter((tag) => values[tag]), ...commaList(values.others)];
  return { tags, ...(values.password ? { password: values.password } : withoutPassword) };
}

export const addUser = () =>
  ask({
    title: "Add a user",
    verb: "Add user",
    fields: [
      text("name", "Name", { required: true }),
      passwordFields("Empty: no login by password."),
      ...tagFields(),
    ],
    async submit(values) {
      const { name } = values;
      await api.create(
        api.path`users/${name}`,
        userBody(values, { password_hash: "" }),
        `User ${quoted(name)}`,
      );
      go(link`users/${name}`);
      return `Added user ${quoted(name)}.`;
    },
  });

export const editUser = ({ name, tags }) =>
  ask({
    title: `Edit user ${quoted(name)}`,
    explanation:
      name === session.user.name &&
      "This is you. A new password ends your session, and without a tag you cannot log in again.",
    verb: "Save",
    fields: [passwordFields("Empty: it stays as it is."), ...tagFields(tags)],
    async submit(values) {
      const where = api.path`users/${name}`;
      const { password_hash, hashing_algorithm } = await api.get(where);
      await api.put(where, userBody(values, { password_hash, hashing_algorithm }));
      return `Saved user ${quoted(name)}.`;
    },
  });

export const deleteUser = ({ name }) =>
  confirm({
    title: `Delete user ${quoted(name)}?`,
    explanation: `${name === session.user.name ? "This is you. " : ""}The user’s permissions go too, and their connections are closed.`,
    verb: "Delete",
    async submit() {
      await api.remove(api.path`users/${name}`);
      go("#/users");
      return `Deleted user ${quoted(name)}.`;
    },
  });
