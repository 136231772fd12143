-- The coordinator's script is the gate's constants, then state.lua, turns.lua, gate.lua, sync.lua.
-- This part keeps requests, the lanes of their keys, and the buckets of their limits.
--
-- | Key                     | Holds                                                           |
-- | meta                    | The server's run id, the epoch, its opening time, a counter     |
-- | workers, sequence       | When each worker's lease ends; the number of its last message   |
-- | tickets, owned:W        | Requests as JSON; the ids of a worker's                         |
-- | inbox:W                 | What others' messages did to a worker's requests                |
-- | lane:L, behind:L        | Requests in a lane, by order (0 once granted); its waiters      |
-- | below:R, followers:R    | A request's waiting descendants; nested requests that it blocks |
-- | bucket:B, window:B      | A limit's counters and reservations; its starts, by time        |
-- | slots:B, heirs:B:S      | Each slot's users, owner first; those who wait to borrow it     |
-- | turns:B, sizes:B        | Waiting batches, by age; those not late, by calls waiting       |
-- | parked:B:BATCH          | A batch's waiting requests, by priority                         |
-- | early, stuck            | Requests that wait for the opening; holders that cannot stop    |
--
-- During a rolling upgrade, each release runs its own script on these same keys. So the names of
-- keys and fields never change, and `sizes` and reservations, which release 0.1.0 does not keep up,
-- are checked before they are believed.

local call, prefix = redis.call, KEYS[1]
local NEVER = math.huge

local function key(...)
  return prefix .. table.concat({...}, ':')
end

local function digits(number) -- cjson would round it to 14 of them
  return string.format('%.0f', number)
end

local meta = cjson.decode(call('GET', key('meta')) or '{}')

-- Limits run on `now`, which is the server's clock plus all the steps that it has taken back.
local clock = call('TIME')
local microseconds = clock[1] * 1e6 + clock[2]
local step_back = math.max(0, (tonumber(meta.clock) or 0) - microseconds)
meta.clock, meta.steps = digits(microseconds), digits((tonumber(meta.steps) or 0) + step_back)
local now = (microseconds + meta.steps) / 1e6

-- Gives orders and fencing tokens. It never falls behind the clock's microseconds, so it goes on
-- growing after the server has lost its data.
local function count()
  meta.count = digits(math.max((tonumber(meta.count) or 0) + 1, microseconds))
  return meta.count
end

local function first(name)
  local head = call('ZRANGE', name, 0, 0, 'WITHSCORES')
  return head[1], tonumber(head[2])
end

-- Requests and buckets are read once, and written back by `store`.
local requests, changed, buckets = {}, {}, {}

local function request_of(id)
  if requests[id] == nil then
    local text = call('HGET', key('tickets'), id)
    requests[id] = text and cjson.decode(text)
  end
  return requests[id]
end

-- Reservations. Each sets aside a slot and some of the rate for a request that waits elsewhere.

local function reserve(bucket, id, cost)
  if not bucket.reserved[id] then
    bucket.reserved[id] = cost
    bucket.reserved_slots = bucket.reserved_slots + 1
    bucket.reserved_cost = bucket.reserved_cost + cost
  end
end

local function unreserve(bucket, id)
  local cost = bucket.reserved[id]
  bucket.reserved[id], bucket.reserved_slots = nil, bucket.reserved_slots - 1
  bucket.reserved_cost = bucket.reserved_slots > 0 and bucket.reserved_cost - cost or 0
end

local function check_reservations(bucket)
  for id in pairs(bucket.reserved) do
    local request, stands = request_of(id), false
    for index = 1, (request and request.parked or 1) - 1 do
      stands = stands or request.needs[index].bucket == bucket.id
    end
    if not stands then
      unreserve(bucket, id)
    end
  end
  bucket.checked = now
end

local function bucket_of(id)
  if not buckets[id] then
    local text = call('GET', key('bucket', id))
    local bucket = text and cjson.decode(text) or {
      id = id, spent = 0, unstarted = 0, slots = 0, waiters = 0, failures = 0,
      paused_until = 0, open_until = 0, keep_until = 0,
    }
    if not bucket.reserved then
      bucket.reserved, bucket.reserved_slots, bucket.reserved_cost, bucket.checked = {}, 0, 0, now
    elseif now >= bucket.checked + RECHECK / 2 then
      check_reservations(bucket)
    end
    buckets[id] = bucket
  end
  return buckets[id]
end

local function store()
  for id in pairs(changed) do
    if requests[id] then
      call('HSET', key('tickets'), id, cjson.encode(requests[id]))
    else
      call('HDEL', key('tickets'), id)
    end
  end
  for id, bucket in pairs(buckets) do
    call('SET', key('bucket', id), cjson.encode(bucket))
    if bucket.slots + bucket.waiters + bucket.unstarted + bucket.reserved_slots > 0 then
      call('PERSIST', key('window', id))
    else
      local seconds = math.max(bucket.keep_until - now, bucket.paused_until - now, 1)
      call('PEXPIRE', key('bucket', id), digits(math.ceil(1000 * seconds)))
      call('PEXPIRE', key('window', id), digits(math.ceil(1000 * seconds)))
      call('DEL', key('sizes', id))
    end
  end
  call('SET', key('meta'), cjson.encode(meta))
end

-- Windows. A start is "COST REQUEST", and counts from when its tool began, not from the grant.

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
    local request = bucket.unstarted > 0 and request_of(id)
    if request and request.unstarted then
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

-- The earliest time at which the rate could admit this cost.
local function admits_at(bucket, need, cost)
  local when = math.max(now, bucket.paused_until)
  if need.rate then
    expire_starts(bucket, need.per)
    local excess, rank = bucket.spent + bucket.reserved_cost + cost - need.rate, 0
    while excess > 1e-9 do -- sums of fractional costs are not exact
      local start = call('ZRANGE', key('window', bucket.id), rank, rank, 'WITHSCORES')
      if not start[1] then -- the rest is reserved, and so has a whole window before it
        return bucket.reserved_slots > 0 and math.max(when, now + need.per) or when
      end
      excess, rank = excess - read_start(start[1]), rank + 1
      when = math.max(when, start[2] + need.per)
    end
  end
  return when
end

-- Slots. One is named after the request that first took it.

local function all_running(bucket, need)
  return bucket.slots >= (need.concurrency or NEVER)
end

local function has_slot(bucket, need)
  return bucket.slots + bucket.reserved_slots < (need.concurrency or NEVER)
end

local function users_of(bucket, slot)
  return cjson.decode(call('HGET', key('slots', bucket.id), slot) or '[]')
end

local function is_ancestor(request, id)
  for _, ancestor in ipairs(request.ancestors) do
    if ancestor == id then
      return true
    end
  end
  return false
end

-- The slot of this limit that the nearest ancestor has, and whether it is free to borrow.
local function inherited(request, bucket)
  for _, id in ipairs(request.ancestors) do
    local ancestor = request_of(id)
    local slot = ancestor and ancestor.slots and ancestor.slots[bucket.id]
    if slot then
      local users = users_of(bucket, slot)
      return slot, is_ancestor(request, users[#users])
    end
  end
end

-- The holders of conflicting claims, its ancestors aside.
local function blockers(request)
  local found = {}
  for _, lane in ipairs(request.opposes) do
    for _, id in ipairs(call('ZRANGEBYSCORE', key('lane', lane), 0, 0)) do
      if not is_ancestor(request, id) then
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

-- Whether every slot of this limit has a user that passes the test.
local function all_slots(need, test)
  local bucket = bucket_of(need.bucket)
  local function without(users)
    return not any(cjson.decode(users), test)
  end
  return all_running(bucket, need) and not any(call('HVALS', key('slots', bucket.id)), without)
end

-- Whether a request waits for holders that pass the test: any on its keys, or one in every slot.
local function held_back_by(request, test)
  if not request.parked then
    return any(blockers(request), test)
  end
  return all_slots(request.needs[request.parked], function(id)
    return not is_ancestor(request, id) and test(id)
  end)
end

local function waits_for_nested(id)
  return call('EXISTS', key('below', id)) == 1
end

-- The first request in the queues of a nested one's keys, if waiting for it is safe: while it waits
-- for something that ends without any nested call's help.
local function waiter_to_yield_to(request)
  local ahead, order = nil, request.order
  for _, lane in ipairs(request.opposes) do
    local found = call(
      'ZRANGEBYSCORE', key('lane', lane), '(0', order and '(' .. order or '+inf',
      'WITHSCORES', 'LIMIT', 0, 1
    )
    if found[1] then
      ahead, order = request_of(found[1]), found[2]
    end
  end
  if not ahead then
    return nil
  elseif ahead.parked then
    local need = ahead.needs[ahead.parked]
    local unsafe = inherited(request, bucket_of(need.bucket)) or all_slots(need, waits_for_nested)
    return not unsafe and ahead.id
  end
  local holders = blockers(ahead)
  return holders[1] and not any(holders, function(id)
    return waits_for_nested(id) or is_ancestor(request, id)
  end) and ahead.id
end

-- Whether this waiting request needs something that will never be given back.
local function deadlocked(request, seen)
  if seen[request.id] == nil then
    seen[request.id] = true -- to come back to a request is to have gone round a circle
    seen[request.id] = held_back_by(request, function(holder)
      return any(call('SMEMBERS', key('below', holder)), function(id)
        return deadlocked(request_of(id), seen)
      end)
    end)
  end
  return seen[request.id]
end
