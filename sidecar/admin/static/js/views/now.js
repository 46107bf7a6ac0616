// Who is running, who is waiting, and how the last hour went.

import { timeChart } from "../chart.js";
import { el } from "../dom.js";
import { UNKNOWN, clock, count, duration, percent, ratio, sum } from "../format.js";
import { explain } from "../panel.js";
import { card, empty, figures, name, note, serviceClass, table } from "../parts.js";
import { outcome, progress, requestButtons } from "../requests.js";
import { tenantName } from "../tenant.js";
import { timeline } from "../timeline.js";

const RECENT_S = 60;
const MOST_FINISHED = 50;

export const REQUEST = {
  title: "Request",
  cell: (request) =>
    el("button.link.name", { title: request.id, onClick: () => explain(request) }, request.id),
};
export const TENANT = { title: "Tenant", cell: (request) => tenantName(request) };
export const CLASS = {
  title: "Class",
  width: 104,
  kind: "wide",
  cell: (request) => serviceClass(request.class),
};
export const MODEL = { title: "Model", kind: "widest", cell: (request) => name(request.model) };
export const BACKEND = {
  title: "Backend",
  width: 140,
  kind: "widest",
  cell: (request) => name(request.backend),
};
export const PROGRESS = { title: "Tokens / forecast", width: 168, kind: "number", cell: progress };
export const PLACE = { title: "Place", width: 90, kind: "place", cell: place };
const RUN = { title: "Run", width: 64, kind: "widest", cell: (request) => el("span.soft", request.run) };
const WHO = [REQUEST, RUN, TENANT, CLASS, MODEL];
export const ACTIONS = {
  title: "Actions",
  width: 136,
  kind: "actions wide",
  cell: (request) => requestButtons(request, "quiet"),
};

export const number = (title, field, format, kind = "") => ({
  title,
  width: 84,
  kind: `number ${kind}`,
  cell: (request) => format(request[field]),
});

// The widths of the three add up alike, so that their columns line up.
const RUNNING = [
  {
    title: "Pauses",
    width: 90,
    kind: "wide",
    cell: (request) => el("span.soft.number", count(request.pauses)),
  },
  ...WHO,
  BACKEND,
  PROGRESS,
  number("Waited", "waited_ms", duration, "wide"),
  number("Running", "running_ms", duration, "wide"),
  ACTIONS,
];

const WAITING = [
  PLACE,
  ...WHO,
  { title: "Note", width: 140, kind: "widest", cell: (request) => el("span.soft", remark(request)) },
  number("Prompt", "prompt_tokens", count, "wide"),
  number("Forecast", "predicted_tokens", count, "wide"),
  number("Waited", "waited_ms", duration),
  number("Starts in", "eta_ms", duration),
  ACTIONS,
];

const FINISHED = [
  {
    title: "Ended",
    width: 90,
    kind: "wide",
    cell: (request) => el("span.soft.number", clock(request.ended_at_s)),
  },
  ...WHO,
  BACKEND,
  number("Tokens", "output_tokens", count, "wide"),
  number("Forecast", "predicted_tokens", count, "wide"),
  number("Waited", "waited_ms", duration, "wide"),
  number("Total", "total_ms", duration),
  { title: "Outcome", width: 136, cell: outcome },
];

function remark({ state, promoted, pauses }) {
  if (state === "paused") return pauses > 1 ? `paused ${pauses} times` : "paused";
  return promoted && "promoted";
}

function place({ state, position, promoted }) {
  if (state === "paused")
    return el("span.mark.pause", { role: "img", "aria-label": "Paused", title: "Paused" });
  return el("span.soft.number", count(position), promoted && el("span", { title: "Promoted" }, "↑"));
}

const requests = (columns, rows) => table(columns, rows, (request) => request.key);

const answeringSlots = ({ backends }) =>
  sum(
    backends.filter((backend) => backend.role !== "prefill"),
    "slots",
  );

export const firstOf = (rows, total) =>
  total > rows.length && note(`Listing ${count(rows.length)} of ${count(total)}.`);

export function now(state) {
  const { snapshot, history } = state;
  const { counts, running, waiting } = snapshot;
  const finished = history.finished.slice(-MOST_FINISHED).reverse();
  return [
    headline(state),
    timeline(state),
    card(
      {
        title: "Running",
        about: count(counts.running),
        rows: Math.min(Math.max(answeringSlots(snapshot), 2), 6),
      },
      running.length ? requests(RUNNING, running) : empty("Nothing is running", idleAdvice(state)),
      firstOf(running, counts.running),
    ),
    card(
      {
        title: "Waiting",
        about: [count(counts.waiting), counts.paused > 0 && `, and ${count(counts.paused)} paused`],
        rows: 7,
      },
      waiting.length
        ? requests(WAITING, waiting)
        : empty("Nobody is waiting", "Requests wait here when every slot is busy."),
      firstOf(waiting, counts.waiting + counts.paused),
    ),
    history.buckets.length > 0 && charts(state),
    finished.length > 0 && card({ title: "Finished", about: "newest first" }, requests(FINISHED, finished)),
  ];
}

function idleAdvice({ snapshot, history }) {
  if (snapshot.counts.waiting) return "Open a waiting request to see why.";
  if (history.finished.length)
    return `The last request ended at ${clock(history.finished.at(-1).ended_at_s)}.`;
  return [
    "Point a client at Headway's data port in place of the backend's, or try ",
    el("code", "headway demo"),
    ".",
  ];
}

function headline({ snapshot, history }) {
  const { counts, at_s: nowS } = snapshot;
  const recent = history.buckets.filter((bucket) => bucket.at_s > nowS - RECENT_S);
  const recentS = Math.max(Math.min(RECENT_S, nowS - history.started_at_s), 1);
  const completed = sum(recent, "completed");
  const waitedMs = recent.reduce((total, bucket) => total + bucket.mean_wait_ms * bucket.completed, 0);
  return figures([
    ["Running", count(counts.running), `of ${count(answeringSlots(snapshot))} slots`],
    ["Waiting", count(counts.waiting), `${counts.paused ? count(counts.paused) : "none"} paused`],
    ["Mean wait", duration(ratio(waitedMs, completed)), "last minute"],
    ["Targets met", percent(ratio(sum(recent, "met_targets"), completed)), "last minute"],
    ["Tokens a second", completed ? count(sum(recent, "output_tokens") / recentS) : UNKNOWN, "last minute"],
    [
      "Completed",
      count(counts.completed),
      `${count(counts.refused)} refused, ${count(counts.failed)} failed`,
    ],
  ]);
}

/** A bucket for every step of the last hour, since the proxy leaves the quiet ones out. */
function everyBucket({ buckets, bucket_s: stepS }, nowS) {
  const firstS = buckets[0].at_s;
  const steps = Math.max(Math.floor((nowS - firstS) / stepS), 0) + 1;
  const all = Array.from({ length: steps }, (_, step) => ({
    at_s: firstS + step * stepS,
    max_waiting: 0,
    max_running: 0,
  }));
  for (const bucket of buckets) all[Math.round((bucket.at_s - firstS) / stepS)] = bucket;
  return all.filter(Boolean);
}

function charts({ snapshot, history }) {
  const buckets = everyBucket(history, snapshot.at_s);
  const column = (field) => buckets.map((bucket) => bucket[field] ?? null);
  const chart = (title, about, format, lines) =>
    card(
      { title, about, half: true },
      timeChart({ label: `${title} over time`, times: column("at_s"), format, lines }),
    );
  return [
    chart("Queue", `the most in each ${history.bucket_s} s`, count, [
      { label: "Waiting", tone: "interactive", filled: true, values: column("max_waiting") },
      { label: "Running", tone: "baseline", dashed: true, values: column("max_running") },
    ]),
    chart("Wait", "of completed requests", duration, [
      { label: "Mean", tone: "interactive", filled: true, values: column("mean_wait_ms") },
      { label: "Longest", tone: "baseline", dashed: true, values: column("max_wait_ms") },
    ]),
  ];
}
