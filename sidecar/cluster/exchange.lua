-- One replica's whole exchange with the others: say what it holds and wants, and hand free slots to the best bids.
-- It compares and grants. Ranks, floors, keys, limits and charges are worked out in `policies`, and come with the bids.
-- A replica always states all that it holds, so a lost message or a flush leaves nothing wrong for long.
local replicas_key, prefix = KEYS[1], ARGV[1]
local me = cjson.decode(ARGV[2])
local GATHERING_MS, KEPT_PLACE_S, LONGEST_TTL_MS = 2500, 0.25, 1e12
local TOTALS_MS = 1000 -- they are summed afresh this often, so no error in them lasts
-- Lists of backends are kept as text, and read only when needed: decoding them all would cost the most.
local COUNTS = "(%x+)=(%d+)"
local clock = redis.call("TIME")
local now_s = clock[1] + clock[2] / 1e6

local function number_at(name)
  return tonumber(redis.call("GET", prefix .. name)) or 0
end

local function store(name, value, ttl_ms)
  redis.call("SET", prefix .. name, string.format("%.17g", value), "PX", math.min(ttl_ms, LONGEST_TTL_MS))
end

for name, value in pairs(me.levels) do
  store(name, math.max(number_at(name), value), me.account_ttl_ms)
end
-- Each replica keeps a copy of the accounts, by which it picks the tenant to bid for.
local balances = {}
for _, charge in ipairs(me.charges) do
  local level = number_at(charge.level)
  local spent = math.max(number_at(charge.account), level - charge.allowance) + charge.amount
  store(charge.level, level, me.account_ttl_ms)
  store(charge.account, spent, me.account_ttl_ms)
  balances[charge.account] = {spent, level}
end
local full_in_s = {}
for name, seconds in pairs(me.rates) do
  full_in_s[name] = math.max(math.max(number_at(name) - now_s, 0) + seconds, 0)
  store(name, now_s + full_in_s[name], math.ceil(full_in_s[name] * 1000) + 1)
end

local replicas, changed, count, neighbours = {}, {[me.id] = true}, 0, 0
local totals = redis.call("GET", prefix .. "totals")
local stored = redis.call("HGETALL", replicas_key)
for index = 1, #stored, 2 do
  local replica = cjson.decode(stored[index + 1])
  if replica.until_s > now_s then
    replicas[stored[index]] = replica
  else
    redis.call("HDEL", replicas_key, stored[index])
    totals = nil
  end
end

-- A grant that its replica has not yet seen stays held, and stands in for the bid that won it.
local own = {
  until_s = now_s + me.ttl_s, machine = me.machine, slots = me.slots, tenants = me.tenants,
  bids = {}, grants = {}, last_grant = me.seen, more_wait = me.more_wait,
}
local answered, before = {}, replicas[me.id]
for _, grant in ipairs(before and before.grants or {}) do
  if grant.number > me.seen then
    table.insert(own.grants, grant)
    answered[grant.bid], own.last_grant = true, grant.number
  end
end
for _, bid in ipairs(me.bids) do
  if not answered[bid.name] then table.insert(own.bids, bid) end
end
replicas[me.id] = me.ttl_s > 0 and own or nil

local slots, tenants = {}, {}
local function add(counts, name, more)
  if name ~= "" then counts[name] = (counts[name] or 0) + more end
end
local function add_slots(text, sign)
  for name, held in string.gmatch(text, COUNTS) do slots[name] = (slots[name] or 0) + sign * held end
end
if totals and before then
  slots = cjson.decode(totals)
  if before.slots ~= me.slots then
    add_slots(before.slots, -1)
    add_slots(me.slots, 1)
    redis.call("SET", prefix .. "totals", cjson.encode(slots), "KEEPTTL")
  end
else
  for _, replica in pairs(replicas) do add_slots(replica.slots, 1) end
  redis.call("SET", prefix .. "totals", cjson.encode(slots), "PX", TOTALS_MS)
end
for _, replica in pairs(replicas) do
  count = count + 1
  if replica.machine == me.machine then neighbours = neighbours + 1 end
  for name, held in pairs(replica.tenants) do add(tenants, name, held) end
  for _, grant in ipairs(replica.grants) do
    add(slots, grant.slots, 1)
    add(tenants, grant.tenant, 1)
  end
end

local elsewhere
if me.asks_elsewhere then
  elsewhere = {}
  for _, bid in ipairs(me.bids) do
    for name in string.gmatch(bid.options, COUNTS) do elsewhere[name] = slots[name] end
  end
  for name, held in string.gmatch(me.slots, COUNTS) do elsewhere[name] = (slots[name] or 0) - held end
end

-- After a flush or a restart the others still hold slots. Nothing is granted until they have said which.
local expected = number_at("gathering")
if not before and me.ttl_s > 0 and me.replicas > math.max(count, expected) then
  expected = me.replicas
  store("gathering", expected, GATHERING_MS)
  redis.call("PUBLISH", prefix .. "news", "")
end
local gathering = count < expected
if expected > 0 and not gathering then redis.call("DEL", prefix .. "gathering") end

local function tenant_is_full(bid)
  return bid.tenant ~= "" and (tenants[bid.tenant] or 0) >= bid.max_running
end

local all_taken = {} -- by `among`, which is the same for the same options in any order
local held_for_floor = {}
local function free_slots_for(bid)
  if gathering or all_taken[bid.among] or tenant_is_full(bid) then return nil end
  for name, limit in string.gmatch(bid.options, COUNTS) do
    if (slots[name] or 0) < tonumber(limit) and not held_for_floor[name] then return name end
  end
  all_taken[bid.among] = true
end

local contenders, lifted, bids_left = {}, {}, 0
local function contend(id, bid, is_granted)
  if gathering or all_taken[bid.among] then return end
  local spent, level = 0, 0
  if bid.account ~= "" then
    spent, level = number_at(bid.account), number_at(bid.level)
    if id == me.id then balances[bid.account] = {spent, level} end
  end
  if bid.on_floor and not is_granted then
    local class = bid.level .. bid.rank
    lifted[class] = math.max(lifted[class] or bid.earned_s, bid.earned_s)
  end
  table.insert(contenders, {id = id, bid = bid, is_granted = is_granted, spent = spent, debt = math.max(spent - level, 0)})
end
for id, replica in pairs(replicas) do
  bids_left = bids_left + #replica.bids + (replica.more_wait and 1 or 0)
  -- One that leaves a grant unclaimed may be dead, and would take a slot with each of its bids.
  local oldest = id ~= me.id and replica.grants[1]
  if not (oldest and oldest.at_s + KEPT_PLACE_S < now_s) then
    for _, bid in ipairs(replica.bids) do contend(id, bid, false) end
  end
  for _, grant in ipairs(replica.grants) do
    if grant.kept and grant.at_s + KEPT_PLACE_S > now_s then
      bids_left = bids_left + 1
      contend(id, grant.kept, true)
    end
  end
end
for _, each in ipairs(contenders) do
  each.rank = lifted[each.bid.level .. each.bid.rank] and me.floor_rank or each.bid.rank
end
table.sort(contenders, function(one, other)
  if one.rank ~= other.rank then return one.rank < other.rank end
  if one.debt ~= other.debt then return one.debt < other.debt end
  return one.bid.key < other.bid.key
end)

local function passes_a_higher_class(bid, pool)
  for _, other in ipairs(contenders) do
    local wants_it = other.bid.rank < bid.rank and string.find(other.bid.options, pool .. "=", 1, true)
    if wants_it and not tenant_is_full(other.bid) then return true end
  end
  return false
end

-- A winner with more waiting keeps its place until it bids again. Otherwise slots that come free together
-- would go one to each replica, whatever their ranks.
local function keep_place(bid)
  add(slots, bid.followed and free_slots_for(bid) or "", 1)
end

for _, each in ipairs(contenders) do
  local replica, bid = replicas[each.id], each.bid
  local free = free_slots_for(bid)
  if each.is_granted then
    keep_place(bid)
  elseif free then
    replica.last_grant, changed[each.id] = replica.last_grant + 1, true
    if not bid.followed then bids_left = bids_left - 1 end
    table.insert(replica.grants, {
      number = replica.last_grant, bid = bid.name, slots = free, tenant = bid.tenant,
      level = bid.level, spent = each.spent, in_debt = each.debt > 0, top_up = bid.top_up,
      on_floor = each.rank == me.floor_rank and passes_a_higher_class(bid, free),
      earned_s = lifted[bid.level .. bid.rank], at_s = now_s, kept = bid.followed and bid,
    })
    for index, other in ipairs(replica.bids) do
      if other == bid then table.remove(replica.bids, index) break end
    end
    add(slots, free, 1)
    add(tenants, bid.tenant, 1)
    keep_place(bid)
  elseif each.rank == me.floor_rank and not tenant_is_full(bid) then
    -- A batching engine's last places are for interactive work, which would never let it drain to this limit.
    -- A limit that is far below the number running is only a replica's first guess.
    local best, limit = string.match(bid.options, COUNTS)
    held_for_floor[best] = held_for_floor[best] or tonumber(limit) >= math.max(math.floor(0.8 * (slots[best] or 0)), 1)
  end
end

-- A replica whose bid is for a full tenant is told, so that it can bid for another.
local full_tenants = {}
for id, replica in pairs(replicas) do
  for _, bid in ipairs(replica.bids) do
    if tenant_is_full(bid) then
      if id == me.id then table.insert(full_tenants, bid.tenant) else changed[id] = true end
    end
  end
end

for id in pairs(changed) do
  if replicas[id] then
    redis.call("HSET", replicas_key, id, cjson.encode(replicas[id]))
  else
    redis.call("HDEL", replicas_key, id)
  end
  if id ~= me.id then redis.call("PUBLISH", prefix .. "wake:" .. id, "") end
end
if me.ttl_s > 0 then redis.call("PEXPIRE", replicas_key, math.ceil(me.ttl_s * 1000)) end
if bids_left > 0 and #me.charges > 0 then me.news.balances = balances end
if next(me.news) and count > 1 then
  me.news.from, me.news.at_s = me.id, now_s
  redis.call("PUBLISH", prefix .. "news", cjson.encode(me.news))
end

for _, grant in ipairs(own.grants) do grant.kept = nil end
return cjson.encode({
  now_s = now_s, replicas = count, neighbours = neighbours, gathering = gathering, contended = bids_left > 0,
  balances = balances, elsewhere = elsewhere, grants = own.grants, full_tenants = full_tenants, full_in_s = full_in_s,
})
