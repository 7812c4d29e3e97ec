-- Renews one replica's lease on each concurrency limit, and grows it as far as the others allow.
-- KEYS: a hash for each limit, from replica to "permits expiry_ms".
-- ARGV: the replica, the lease in ms, and for each key its limit and the permits held and wanted.
local time = redis.call("TIME")
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)
local replica, lease_ms = ARGV[1], tonumber(ARGV[2])
local granted = {}

for index, key in ipairs(KEYS) do
  local free = tonumber(ARGV[3 * index])
  local held, wanted = tonumber(ARGV[3 * index + 1]), tonumber(ARGV[3 * index + 2])
  local leases = redis.call("HGETALL", key)
  for place = 1, #leases, 2 do
    local permits, expiry_ms = string.match(leases[place + 1], "(%d+) (%d+)")
    if tonumber(expiry_ms) <= now_ms then
      redis.call("HDEL", key, leases[place])
    elseif leases[place] ~= replica then
      free = free - permits
    end
  end
  granted[index] = math.max(0, math.min(wanted, free))
  local lease = string.format("%d %d", math.max(held, granted[index]), now_ms + lease_ms)
  redis.call("HSET", key, replica, lease)
  redis.call("PEXPIRE", key, lease_ms)
end
return granted
