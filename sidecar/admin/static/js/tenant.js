// How a tenant is shown: by its readable name, which need not be unique.

import { el } from "./dom.js";
import { UNKNOWN } from "./format.js";
import { state } from "./store.js";

/** A request, a span or a row of tenants, by its name and its id. */
export function inFull({ tenant_name: readable, tenant, name }) {
  const id = tenant ?? name;
  return readable === id ? id : `${readable} (${id})`;
}

/** With its id only if another of `peers` has the same name. */
export function inShort(row, peers = state.snapshot?.tenants ?? []) {
  const id = row.tenant ?? row.name;
  const shared = peers.some((peer) => peer.tenant_name === row.tenant_name && peer.name !== id);
  return shared ? inFull(row) : row.tenant_name;
}

export const tenantName = (row, peers) => el("span.name", { title: inFull(row) }, inShort(row, peers) || UNKNOWN);
