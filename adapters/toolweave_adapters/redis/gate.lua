-- Grants claims, slots and rate together, by the rules at the head of toolweave/_gate.py.

local PATIENCE, MAX_PAUSE = 5, 60

-- A service counts a call a little after it begins here, so a start is put this share of its
-- window later, or at the call's end if that is sooner.
local MARGIN = 0.02

local news = {}

local function tell(ticket, ...)
  news[ticket.worker] = news[ticket.worker] or {}
  table.insert(news[ticket.worker], {ticket.id, ...})
end

-- Work that an operation has set off. It is done in turn, so that those woken from a key's queue
-- go before a limit hands out the same slot.
local woken, returned, stirred = {done = 0}, {done = 0}, {done = 0}

local function stir(bucket)
  if bucket.waiters > 0 then
    table.insert(stirred, bucket)
  end
end

-- Asks the ticket's worker to poke it then. Redis runs nothing unasked.
local function ring(ticket, when)
  if when < (ticket.alarm or NEVER) then
    ticket.alarm, changed[ticket.id] = when, true
    tell(ticket, 'alarm', when - now)
  end
end

local function note_wait(ticket, cause)
  if ticket.cause then
    local seconds = math.max(0, now - ticket.since)
    ticket.waited[ticket.cause] = (ticket.waited[ticket.cause] or 0) + seconds
  end
  ticket.cause, ticket.since = cause, now
end

local function deadline(ticket, need)
  return (ticket.limited_since or now) + (need.max_wait or NEVER)
end

local function park(ticket, index, bucket)
  ticket.parked, ticket.mark = index, count() .. ticket.id
  ticket.limited_since = ticket.limited_since or now
  call('ZADD', key('parked', bucket.id, ticket.batch), -ticket.priority, ticket.mark)
  call('ZADD', key('turns', bucket.id), 'NX', meta.count, ticket.batch)
  bucket.waiters = bucket.waiters + 1
  stir(bucket)
end

local function unpark(ticket)
  if ticket.parked then
    local bucket = bucket_of(ticket.needs[ticket.parked].bucket)
    local queue = key('parked', bucket.id, ticket.batch)
    call('ZREM', queue, ticket.mark)
    if call('EXISTS', queue) == 0 then
      call('ZREM', key('turns', bucket.id), ticket.batch)
    end
    ticket.parked, bucket.waiters = nil, bucket.waiters - 1
    stir(bucket) -- it may have held the bucket's only alarm
  end
end

local function enter_keys(ticket, order)
  ticket.order = order
  for _, lane in ipairs(ticket.enters) do
    call('ZADD', key('lane', lane), order, ticket.id)
  end
end

local function leave_keys(ticket)
  if not ticket.order then
    return
  end
  if ticket.behind then
    call('ZREM', key('behind', ticket.behind), ticket.id)
  end
  ticket.order, ticket.behind = nil, nil
  local free = {}
  for _, lane in ipairs(ticket.enters) do
    call('ZREM', key('lane', lane), ticket.id)
    if call('EXISTS', key('behind', lane)) == 1 then
      local _, head = first(key('lane', lane))
      for _, id in ipairs(call('ZRANGEBYSCORE', key('behind', lane), '-inf', head or '+inf')) do
        call('ZREM', key('behind', lane), id)
        table.insert(free, ticket_of(id))
      end
    end
  end
  table.sort(free, function(a, b) return a.order < b.order end)
  for _, other in ipairs(free) do
    table.insert(woken, other.id)
  end
end

local function stop_waiting(ticket)
  if ticket.cause then
    note_wait(ticket, nil)
    unpark(ticket)
    for _, id in ipairs(ticket.ancestors) do
      call('SREM', key('below', id), ticket.id)
    end
  end
end

local function grant(ticket)
  stop_waiting(ticket)
  enter_keys(ticket, '0')
  ticket.slots = {}
  for _, need in ipairs(ticket.needs) do
    local bucket = bucket_of(need.bucket)
    if need.rate then
      set_start(ticket.id, need, now)
      ticket.unstarted, bucket.unstarted = true, bucket.unstarted + 1
    end
    if need.concurrency then
      local slot, free = inherited(ticket, bucket)
      local users = free and users_of(bucket, slot) or {}
      if not free then
        slot, bucket.slots = ticket.id, bucket.slots + 1
      end
      table.insert(users, ticket.id)
      call('HSET', key('slots', bucket.id), slot, cjson.encode(users))
      ticket.slots[bucket.id] = slot
    end
    if bucket.failures >= (need.breaker or NEVER) then
      bucket.open_until = now + need.cooldown -- only this one tests the service
    end
  end
end

-- The tool began at `began`, or never will if that is nil. No start is put after `latest`.
local function stamp(ticket, began, latest)
  for _, need in ipairs(ticket.needs) do
    if need.rate then
      local bucket = bucket_of(need.bucket)
      bucket.unstarted = bucket.unstarted - 1
      if began then
        set_start(ticket.id, need, math.min(began + MARGIN * need.per, latest))
      elseif call('ZREM', key('window', bucket.id), start_of(ticket.id, need)) == 1 then
        bucket.spent = bucket.spent - need.cost
      end
      stir(bucket)
    end
  end
  ticket.unstarted, changed[ticket.id] = nil, true
end

local function give_back(ticket, bucket, slot)
  local users = {}
  for _, id in ipairs(users_of(bucket, slot)) do
    if id ~= ticket.id then
      table.insert(users, id)
    end
  end
  if #users > 0 then
    call('HSET', key('slots', bucket.id), slot, cjson.encode(users))
    table.insert(returned, {bucket, slot})
  else
    call('HDEL', key('slots', bucket.id), slot)
    call('DEL', key('heirs', bucket.id, slot))
    bucket.slots = bucket.slots - 1
    stir(bucket)
  end
end

local function remove(ticket)
  stop_waiting(ticket)
  leave_keys(ticket)
  if ticket.unstarted then -- its worker is gone, and may have started it a moment ago
    stamp(ticket, now, now)
  end
  for bucket, slot in pairs(ticket.slots or {}) do
    give_back(ticket, bucket_of(bucket), slot)
  end
  if ticket.followed then
    for _, id in ipairs(call('LRANGE', key('followers', ticket.id), 0, -1)) do
      table.insert(woken, id)
    end
    call('DEL', key('followers', ticket.id))
  end
  if ticket.stuck then
    call('SREM', key('stuck'), ticket.id)
  end
  call('SREM', key('owned', ticket.worker), ticket.id)
  tickets[ticket.id], changed[ticket.id] = false, true
end

local function refuse(ticket, why, seconds)
  tell(ticket, why, seconds)
  remove(ticket)
end

local function wait(ticket, cause)
  if not ticket.cause then
    ticket.began_waiting = now
    for _, id in ipairs(ticket.ancestors) do
      call('SADD', key('below', id), ticket.id)
    end
  end
  note_wait(ticket, cause)
  if #ticket.ancestors > 0 and deadlocked(ticket, {}) then
    refuse(ticket, 'cycle')
  elseif ticket.parked then
    ring(ticket, deadline(ticket, ticket.needs[ticket.parked]))
  end
end

-- Why this limit will not admit the ticket in time, and when it might.
local function hopeless(ticket, need, bucket, when)
  if bucket.open_until > now then
    return 'down', bucket.open_until - now
  end
  local paused = not need.max_wait and bucket.paused_until > now + MAX_PAUSE
  if when > now and (paused or when > deadline(ticket, need)) then
    return 'slow', when - now
  end
end

local function limits_admit(ticket)
  unpark(ticket)
  for index, need in ipairs(ticket.needs) do
    local bucket = bucket_of(need.bucket)
    local when = admits_at(bucket, need)
    local why, seconds = hopeless(ticket, need, bucket, when)
    if why then
      refuse(ticket, why, seconds)
      return false
    end
    local slot, free = inherited(ticket, bucket)
    local no_slot = is_full(bucket, need) and not free
    -- One that has queued already is not sent to the back, or two limits could pass it to and fro.
    local newcomer = not ticket.cause and not slot
    if when > now or no_slot or (newcomer and bucket.waiters > 0) then
      park(ticket, index, bucket)
      if slot then
        call('RPUSH', key('heirs', bucket.id, slot), ticket.id)
        if when > now then -- the next in turn may be waiting for the slot it can borrow
          ring(ticket, when)
        end
      end
      leave_keys(ticket)
      wait(ticket, no_slot and 'slots' or 'rate')
      return false
    end
  end
  return true
end

local function keys_admit(ticket)
  if #ticket.ancestors > 0 then
    local blocker = blockers(ticket)[1]
    if blocker then
      ticket_of(blocker).followed, changed[blocker] = true, true
      call('RPUSH', key('followers', blocker), ticket.id)
    end
    return not blocker
  end
  for _, lane in ipairs(ticket.opposes) do
    local _, head = first(key('lane', lane))
    if head and head < (tonumber(ticket.order) or NEVER) then
      if not ticket.order then
        enter_keys(ticket, count())
      end
      ticket.behind = lane
      call('ZADD', key('behind', lane), ticket.order, ticket.id)
      return false
    end
  end
  return true
end

-- Grant the ticket, or put it where it must wait.
local function try(ticket)
  changed[ticket.id] = true
  if not limits_admit(ticket) then
    return
  end
  if keys_admit(ticket) then
    grant(ticket)
    ticket.token = count()
    tell(ticket, 'granted', ticket.token, ticket.waited)
  else
    wait(ticket, 'claims')
  end
end

-- Let waiters through for as long as the limit admits the next in turn.
local function pump(bucket)
  while bucket.waiters > 0 do
    local batch = first(key('turns', bucket.id))
    local ticket = ticket_of(string.sub(first(key('parked', bucket.id, batch)), #meta.count + 1))
    local need = ticket.needs[ticket.parked]
    local when = admits_at(bucket, need)
    if (when > now or is_full(bucket, need)) and not hopeless(ticket, need, bucket, when) then
      if when > now then
        ring(ticket, when)
      end
      return
    end
    call('ZADD', key('turns', bucket.id), count(), batch)
    try(ticket)
  end
end

-- Offer a slot that has come back to the descendants that wait to borrow it.
local function lend(bucket, slot)
  local heirs, users = key('heirs', bucket.id, slot), #users_of(bucket, slot)
  for _ = 1, call('LLEN', heirs) do
    if #users_of(bucket, slot) > users then
      return
    end
    local heir = ticket_of(call('LPOP', heirs))
    if heir and heir.parked and heir.needs[heir.parked].bucket == bucket.id then
      try(heir)
    end
  end
end

local function take(queue)
  queue.done = queue.done + 1
  return queue[queue.done]
end

local function finish()
  while true do
    if woken.done < #woken then
      local ticket = ticket_of(take(woken))
      if ticket and not ticket.token then
        try(ticket)
      end
    elseif returned.done < #returned then
      lend(unpack(take(returned)))
    elseif stirred.done < #stirred then
      pump(take(stirred))
    else
      return
    end
  end
end
