-- Draws on each tenant's allowances of requests and tokens, which refill evenly over a minute.
-- KEYS: one for each tenant. ARGV: an order for each, as JSON. Pairs are [requests, tokens].
-- Where the replicas' limits differ, as during a rollout, the lowest holds. A limit of 0 is none.
local time = redis.call("TIME")
local now_s = time[1] + time[2] / 1e6
local replies = {}

local function lower(one, other)
  return (one > 0 and (other == 0 or one < other)) and one or other
end

for index, key in ipairs(KEYS) do
  local order = cjson.decode(ARGV[index])
  local before = cjson.decode(redis.call("GET", key) or "[0, 0, 0]")
  local limits_before, by_replica = before[4] or { 0, 0 }, before[5] or {}
  by_replica[order.replica] = nil
  local others = { 0, 0 }
  for replica, theirs in pairs(by_replica) do
    if theirs[3] < now_s then
      by_replica[replica] = nil
    else
      others = { lower(others[1], theirs[1]), lower(others[2], theirs[2]) }
    end
  end
  by_replica[order.replica] = { order.per_minute[1], order.per_minute[2], now_s + order.lease_s }

  local limits, used = {}, {}
  for kind = 1, 2 do
    limits[kind] = lower(order.per_minute[kind], others[kind])
    -- What was used under a higher limit would otherwise be a debt of many minutes.
    if limits[kind] < limits_before[kind] then
      before[kind] = before[kind] * limits[kind] / limits_before[kind]
    end
    local refilled = limits[kind] * math.max(0, now_s - before[3]) / 60
    used[kind] = math.max(0, math.max(0, before[kind] - refilled) + order.owed[kind])
  end

  -- More than the whole allowance may be taken when it is full, or it could never be.
  local function take(amounts)
    for kind = 1, 2 do
      local limit = limits[kind]
      if limit > 0 and used[kind] + math.min(amounts[kind], limit) > limit then
        return 0
      end
    end
    used = { used[1] + amounts[1], used[2] + amounts[2] }
    return 1
  end

  local granted, has_refused = {}, false
  for place, tokens in ipairs(order.claims) do
    granted[place] = take({ 1, tokens })
    has_refused = has_refused or granted[place] == 0
  end
  local has_credit = has_refused and 0 or take(order.wanted)

  local minutes = 1
  for kind = 1, 2 do
    used[kind] = limits[kind] > 0 and used[kind] or 0
    minutes = math.max(minutes, used[kind] / math.max(1, limits[kind]))
  end
  local state = string.format(
    "[%.6f, %.6f, %.6f, %s, %s]",
    used[1], used[2], now_s, cjson.encode(limits), cjson.encode(by_replica)
  )
  redis.call("SET", key, state, "EX", math.ceil(60 * minutes))
  replies[index] = { granted, has_credit, others, tostring(used[1]), tostring(used[2]) }
end
return replies
