// How much of the backends' time could make way, and why the rest could not.

import { el } from "../dom.js";
import { duration, percent, sentence, words } from "../format.js";
import { card, facts, gauge, note } from "../parts.js";

/** Sets what is between backticks as code. */
const withCode = (text) => text.split("`").map((part, place) => (place % 2 ? el("code", part) : part));

const obstacle = ({ reason, share, why, advice }) =>
  note(
    el("strong", `${sentence(words(reason))}, ${share < 0.005 ? "under 1%" : percent(share)}. `),
    withCode(`${why} ${advice}`),
  );

export function pausable({ pausable: view }) {
  if (!view.backend_s) return null;
  return card(
    { title: "Pausing", about: `${duration(view.backend_s * 1000)} of backend time since the start` },
    facts([
      ["Pausable", gauge(view.pausable_share)],
      ["Not checked", gauge(view.unchecked_share)],
      ["Not pausable", gauge(view.unpausable_share)],
    ]),
    view.obstacles.map(obstacle),
    note("Each finished request counts whole, although none can be paused while its prompt is read."),
  );
}
