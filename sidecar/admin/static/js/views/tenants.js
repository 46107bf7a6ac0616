// Each tenant's share of the backends against its weight, and how it has fared.

import { el } from "../dom.js";
import { UNKNOWN, count, duration, percent, ratio } from "../format.js";
import { card, empty, gauge, note, table } from "../parts.js";
import { tenantName } from "../tenant.js";

const label = (tenant) => (tenant.is_other ? el("em.soft", "all the others") : tenantName(tenant));
const number = (title, cell) => ({ title, cell, kind: "number" });
const wide = (column) => ({ ...column, kind: `${column.kind} wide` });

const SHARES = [
  { title: "Tenant", cell: label },
  { title: "Share used", cell: (tenant) => gauge(tenant.share, { target: tenant.weight_share }) },
  number("Share by weight", (tenant) => percent(tenant.weight_share)),
  wide(number("Weight", (tenant) => tenant.weight ?? UNKNOWN)),
  wide(number("Backend time", (tenant) => duration(tenant.backend_s * 1000))),
];

const SERVICE = [
  { title: "Tenant", cell: label },
  wide(number("Running", (tenant) => count(tenant.running))),
  wide(number("Waiting", (tenant) => count(tenant.waiting))),
  wide(number("Completed", (tenant) => count(tenant.completed))),
  number("Mean wait", (tenant) => duration(tenant.mean_wait_ms)),
  wide(number("Longest wait", (tenant) => duration(tenant.max_wait_ms))),
  number("Targets met", (tenant) => percent(ratio(tenant.met_targets, tenant.completed))),
  number("Refused", (tenant) =>
    el("span", { class: tenant.refused ? "bad" : "soft" }, count(tenant.refused)),
  ),
];

export function tenants({ snapshot }) {
  const about = `last ${duration(snapshot.tenant_window_s * 1000)}`;
  if (!snapshot.tenants.length) {
    return card(
      { title: "Tenants", about },
      empty(
        "No tenant has sent a request",
        "A request's tenant comes from its API key, or from the ",
        el("code", "X-Headway-Tenant"),
        " header.",
      ),
    );
  }
  const rows = (columns) => table(columns, snapshot.tenants, (tenant) => `${tenant.is_other}:${tenant.name}`);
  return [
    card(
      { title: "Share of backend time", about },
      rows(SHARES),
      note(
        "The tick is the share that a tenant's weight would give it if all were busy. What one leaves unused, the others may take.",
      ),
    ),
    card({ title: "Service", about }, rows(SERVICE)),
  ];
}
