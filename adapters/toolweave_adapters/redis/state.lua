-- The coordinator's script is state.lua, gate.lua and sync.lua, joined in that order.
-- This part keeps tickets, the lanes of their keys, and the buckets of their limits.
--
-- | Key                     | Holds                                                        |
-- | meta                    | The server's run id, the epoch, its opening time, a counter  |
-- | workers, sequence       | When each worker's lease ends; the number of its last message|
-- | tickets, owned:W        | Tickets as JSON; the ids of a worker's                       |
-- | inbox:W                 | What others' messages did to a worker's tickets              |
-- | lane:L, behind:L        | Tickets in a lane, by order (0 once granted); its waiters    |
-- | below:T, followers:T    | A ticket's waiting descendants; nested tickets it blocks     |
-- | bucket:B, window:B      | A limit's counters; its starts, by time                      |
-- | slots:B, heirs:B:S      | Each slot's users, owner first; those who wait to borrow it  |
-- | turns:B, parked:B:BATCH | Waiting batches in turn; a batch's tickets, by priority      |
-- | early, stuck            | Tickets that wait for the opening; holders that cannot stop  |

local call, prefix = redis.call, KEYS[1]
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local NEVER = math.huge

local function key(...)
  return prefix .. table.concat({...}, ':')
end

local meta = cjson.decode(call('GET', key('meta')) or '{}')

-- Gives orders and fencing tokens. It never falls behind the clock's microseconds, so it goes on
-- growing after the server has lost its data. It is kept as text because cjson rounds to 14 digits.
local function count()
  local next = math.max((tonumber(meta.count) or 0) + 1, clock[1] * 1e6 + clock[2])
  meta.count = string.format('%.0f', next)
  return meta.count
end

local function first(name)
  local head = call('ZRANGE', name, 0, 0, 'WITHSCORES')
  return head[1], tonumber(head[2])
end

-- Tickets and buckets are read once, and written back by `store`.
local tickets, changed, buckets = {}, {}, {}

local function ticket_of(id)
  if tickets[id] == nil then
    local text = call('HGET', key('tickets'), id)
    tickets[id] = text and cjson.decode(text)
  end
  return tickets[id]
end

local function bucket_of(id)
  if not buckets[id] then
    local text = call('GET', key('bucket', id))
    buckets[id] = text and cjson.decode(text) or {
      id = id, spent = 0, unstarted = 0, slots = 0, waiters = 0, failures = 0,
      paused_until = 0, open_until = 0, keep_until = 0,
    }
  end
  return buckets[id]
end

local function store()
  for id in pairs(changed) do
    if tickets[id] then
      call('HSET', key('tickets'), id, cjson.encode(tickets[id]))
    else
      call('HDEL', key('tickets'), id)
    end
  end
  for id, bucket in pairs(buckets) do
    call('SET', key('bucket', id), cjson.encode(bucket))
    if bucket.slots + bucket.waiters + bucket.unstarted > 0 then
      call('PERSIST', key('window', id))
    else
      local last = math.ceil(1000 * math.max(bucket.keep_until, bucket.paused_until, now + 1))
      call('PEXPIREAT', key('bucket', id), string.format('%.0f', last))
      call('PEXPIREAT', key('window', id), string.format('%.0f', last))
    end
  end
  call('SET', key('meta'), cjson.encode(meta))
end

-- Windows. A start is "COST TICKET", and counts from when its tool began, not from the grant.

local function start_of(id, need)
  return need.cost .. ' ' .. id
end

local function read_start(start)
  local cost, id = string.match(start, '(%S+) (%S+)')
  return tonumber(cost), id
end

local function set_start(id, need, time)
  local bucket = bucket_of(need.bucket)
  if call('ZADD', key('window', bucket.id), time, start_of(id, need)) == 1 then
    bucket.spent = bucket.spent + need.cost
  end
  bucket.keep_until = math.max(bucket.keep_until, time + need.per)
end

local function expire_starts(bucket, per)
  local window = key('window', bucket.id)
  local old = call('ZRANGEBYSCORE', window, '-inf', now - per)
  for _, start in ipairs(old) do
    local cost, id = read_start(start)
    local ticket = bucket.unstarted > 0 and ticket_of(id)
    if ticket and ticket.unstarted then
      call('ZADD', window, now, start)
    else
      call('ZREM', window, start)
      bucket.spent = bucket.spent - cost
    end
  end
  if #old > 0 and call('EXISTS', window) == 0 then
    bucket.spent = 0
  end
end

-- The earliest time at which the rate could admit this need.
local function admits_at(bucket, need)
  local when = math.max(now, bucket.paused_until)
  if need.rate then
    expire_starts(bucket, need.per)
    local excess, rank = bucket.spent + need.cost - need.rate, 0
    while excess > 1e-9 do -- sums of fractional costs are not exact
      local start = call('ZRANGE', key('window', bucket.id), rank, rank, 'WITHSCORES')
      if not start[1] then
        break
      end
      excess, rank = excess - read_start(start[1]), rank + 1
      when = math.max(when, start[2] + need.per)
    end
  end
  return when
end

-- Slots. One is named after the ticket that first took it.

local function is_full(bucket, need)
  return bucket.slots >= (need.concurrency or NEVER)
end

local function users_of(bucket, slot)
  return cjson.decode(call('HGET', key('slots', bucket.id), slot) or '[]')
end

local function is_ancestor(ticket, id)
  for _, ancestor in ipairs(ticket.ancestors) do
    if ancestor == id then
      return true
    end
  end
  return false
end

-- The slot of this limit that the nearest ancestor has, and whether it is free to borrow.
local function inherited(ticket, bucket)
  for _, id in ipairs(ticket.ancestors) do
    local ancestor = ticket_of(id)
    local slot = ancestor and ancestor.slots and ancestor.slots[bucket.id]
    if slot then
      local users = users_of(bucket, slot)
      return slot, is_ancestor(ticket, users[#users])
    end
  end
end

-- The holders of conflicting claims, its ancestors aside.
local function blockers(ticket)
  local found = {}
  for _, lane in ipairs(ticket.opposes) do
    for _, id in ipairs(call('ZRANGEBYSCORE', key('lane', lane), 0, 0)) do
      if not is_ancestor(ticket, id) then
        found[#found + 1] = id
      end
    end
  end
  return found
end

local function any(list, test)
  for _, one in ipairs(list) do
    if test(one) then
      return true
    end
  end
  return false
end

-- Whether a ticket waits for holders that pass the test: any on its keys, or one in every slot.
local function held_back_by(ticket, test)
  if not ticket.parked then
    return any(blockers(ticket), test)
  end
  local need = ticket.needs[ticket.parked]
  local bucket = bucket_of(need.bucket)
  return is_full(bucket, need) and not any(call('HVALS', key('slots', bucket.id)), function(users)
    return not any(cjson.decode(users), function(id)
      return not is_ancestor(ticket, id) and test(id)
    end)
  end)
end

-- Whether this waiting ticket needs something that will never be given back.
local function deadlocked(ticket, seen)
  if seen[ticket.id] == nil then
    seen[ticket.id] = true -- to come back to a ticket is to have gone round a circle
    seen[ticket.id] = held_back_by(ticket, function(holder)
      return any(call('SMEMBERS', key('below', holder)), function(id)
        return deadlocked(ticket_of(id), seen)
      end)
    end)
  end
  return seen[ticket.id]
end
