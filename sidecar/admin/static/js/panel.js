// One request: what it is, why it waited, and why it went where it did.

import { describe, get } from "./api.js";
import { modal } from "./dialogs.js";
import { el } from "./dom.js";
import { count, duration, shortened } from "./format.js";
import { facts, name, serviceClass } from "./parts.js";
import { outcome, progress, requestButtons } from "./requests.js";
import { state, subscribe, update } from "./store.js";
import { inFull } from "./tenant.js";

export function explain({ key }) {
  update({ panel: { key } });
  refresh(key);
}

async function refresh(key) {
  const news = await get(`requests/${encodeURIComponent(key)}`).then(
    (explanation) => ({ explanation, problem: null }),
    (error) => ({ problem: describe(error), forgotten: error.status === 404 }),
  );
  if (state.panel?.key === key) update({ panel: { ...state.panel, ...news } });
}

subscribe(({ snapshot }) => {
  const { panel } = state;
  if (snapshot && panel && !panel.forgotten && panel.explanation?.state !== "done") refresh(panel.key);
});

const close = () => update({ panel: null });

export function requestPanel({ explanation, problem }, toast) {
  return modal(
    { kind: "side", label: "Request", onClose: close },
    el(
      "header",
      el("h2", explanation ? shortened(explanation.id) : "Request"),
      el("button", { onClick: close }, "Close"),
    ),
    problem && el("section", el("p.bad", { role: "alert" }, `Cannot look it up: ${problem}`)),
    explanation && details(explanation),
    el("p.toast", { role: "status" }, toast), // the page's own lies under a modal dialog
  );
}

function details(request) {
  const { live, finished } = request;
  const common = live ?? finished;
  const reasons = (title, sentences, otherwise) =>
    el(
      "section",
      el("h3", title),
      sentences.length ? sentences.map((each) => el("p", each)) : el("p.soft", otherwise),
    );
  return [
    reasons("Why it waited", request.why_waited, "It did not wait."),
    reasons("Why it went there", request.why_placed, live ? "It has not started yet." : "It never started."),
    el(
      "section",
      facts([
        ["State", live ? live.state : outcome(finished)],
        ["Tenant", name(inFull(request))],
        ["Class", serviceClass(request.class)],
        ["Model", name(request.model)],
        common.run != null && ["Run", String(common.run)],
        common.backend && ["Backend", name(common.backend)],
        live?.position > 0 && ["Place in line", count(live.position)],
        ["Waited", duration(common.waited_ms)],
        live?.eta_ms != null && ["Starts in", `about ${duration(live.eta_ms)}`],
        finished && ["First token", duration(finished.first_token_ms)],
        finished && ["Total", duration(finished.total_ms)],
        common.pauses > 0 && ["Pauses", count(common.pauses)],
        ["Prompt", `${count(common.prompt_tokens)} tokens`],
        live && ["Tokens / forecast", progress(live)],
        finished && [
          "Answer",
          `${count(finished.output_tokens)} tokens, forecast ${count(finished.predicted_tokens)}`,
        ],
      ]),
    ),
    live && el("section", el("div.buttons", requestButtons(live))),
  ];
}
