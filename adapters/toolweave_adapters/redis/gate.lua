-- Grants keys, slots and rate, by the rules at the head of toolweave/_scheduling/gate.py.

-- A service counts a call a little after it begins here, so a start is put this share of its
-- window later, or at the call's end if that is sooner.
local MARGIN = 0.02

local news = {}

local function tell(request, ...)
  news[request.worker] = news[request.worker] or {}
  table.insert(news[request.worker], {request.id, ...})
end

-- Work that an operation has set off. Doing it in turn, not by recursion, keeps the stack flat.
local to_try, to_lend, to_serve = {done = 0}, {done = 0}, {done = 0}

local function serve_later(bucket)
  if bucket.waiters > 0 then
    table.insert(to_serve, bucket)
  end
end

-- Asks the request's worker to poke it then. Redis runs nothing unasked.
local function set_alarm(request, when)
  if when < (request.alarm or NEVER) then
    request.alarm, changed[request.id] = when, true
    tell(request, 'alarm', when - now)
  end
end

local function note_wait(request, cause)
  if request.cause then
    local seconds = math.max(0, now - request.since)
    request.waited[request.cause] = (request.waited[request.cause] or 0) + seconds
  end
  request.cause, request.since = cause, now
end

local function gives_up_at(request, need)
  return (request.limited_since or now) + (need.max_wait or NEVER)
end

local function join_queue(request, index, bucket)
  request.parked, request.mark = index, request.mark or count() .. request.id
  request.limited_since = request.limited_since or now
  call('ZADD', key('parked', bucket.id, request.batch), -request.priority, request.mark)
  local began = digits(1e6 * (request.batch_began or now))
  call('ZADD', key('turns', bucket.id), 'NX', began, request.batch)
  resize(bucket, request.batch)
  bucket.waiters = bucket.waiters + 1
  serve_later(bucket)
end

-- Leave the limit where it waits. Returns the ids of the buckets that it had reserved, as a set.
local function leave_queue(request)
  local had = {}
  if request.parked then
    local bucket = bucket_of(request.needs[request.parked].bucket)
    call('ZREM', key('parked', bucket.id, request.batch), request.mark)
    resize(bucket, request.batch)
    bucket.waiters = bucket.waiters - 1
    serve_later(bucket) -- it may have held the bucket's only alarm
    for index = 1, request.reserves and request.parked - 1 or 0 do
      bucket = bucket_of(request.needs[index].bucket)
      if bucket.reserved[request.id] then
        unreserve(bucket, request.id)
        serve_later(bucket)
        had[bucket.id] = true
      end
    end
    request.parked, request.reserves = nil, nil
  end
  return had
end

local function enter_keys(request, order)
  request.order = order
  for _, lane in ipairs(request.enters) do
    call('ZADD', key('lane', lane), order, request.id)
  end
end

local function leave_keys(request)
  if not request.order then
    return
  end
  if request.behind then
    call('ZREM', key('behind', request.behind), request.id)
  end
  request.order, request.behind = nil, nil
  local free = {}
  for _, lane in ipairs(request.enters) do
    call('ZREM', key('lane', lane), request.id)
    if call('EXISTS', key('behind', lane)) == 1 then
      local _, head = first(key('lane', lane))
      for _, id in ipairs(call('ZRANGEBYSCORE', key('behind', lane), '-inf', head or '+inf')) do
        call('ZREM', key('behind', lane), id)
        table.insert(free, request_of(id))
      end
    end
  end
  table.sort(free, function(a, b) return a.order < b.order end)
  for _, other in ipairs(free) do
    table.insert(to_try, other.id)
  end
  if request.followed then
    for _, id in ipairs(call('LRANGE', key('followers', request.id), 0, -1)) do
      table.insert(to_try, id)
    end
    call('DEL', key('followers', request.id))
    request.followed = nil
  end
end

local function stop_waiting(request)
  if request.cause then
    note_wait(request, nil)
    leave_queue(request)
    for _, id in ipairs(request.ancestors) do
      call('SREM', key('below', id), request.id)
    end
  end
end

local function grant(request)
  stop_waiting(request)
  enter_keys(request, '0')
  request.slots = {}
  for _, need in ipairs(request.needs) do
    local bucket = bucket_of(need.bucket)
    if need.rate then
      set_start(request.id, need, now)
      request.unstarted, bucket.unstarted = true, bucket.unstarted + 1
    end
    if need.concurrency then
      local slot, free = inherited(request, bucket)
      local users = free and users_of(bucket, slot) or {}
      if not free then
        slot, bucket.slots = request.id, bucket.slots + 1
      end
      table.insert(users, request.id)
      call('HSET', key('slots', bucket.id), slot, cjson.encode(users))
      request.slots[bucket.id] = slot
    end
    if bucket.failures >= (need.breaker or NEVER) then
      bucket.open_until = now + need.cooldown -- only this one tests the service
    end
  end
end

-- The tool began at `began`, or never will if that is nil. No start is put after `latest`.
local function stamp(request, began, latest)
  for _, need in ipairs(request.needs) do
    if need.rate then
      local bucket = bucket_of(need.bucket)
      bucket.unstarted = bucket.unstarted - 1
      if began then
        set_start(request.id, need, math.min(began + MARGIN * need.per, latest))
      elseif call('ZREM', key('window', bucket.id), start_of(request.id, need)) == 1 then
        bucket.spent = bucket.spent - need.cost
      end
      serve_later(bucket)
    end
  end
  request.unstarted, changed[request.id] = nil, true
end

local function give_back(request, bucket, slot)
  local users = {}
  for _, id in ipairs(users_of(bucket, slot)) do
    if id ~= request.id then
      table.insert(users, id)
    end
  end
  if #users > 0 then
    call('HSET', key('slots', bucket.id), slot, cjson.encode(users))
    table.insert(to_lend, {bucket, slot})
  else
    call('HDEL', key('slots', bucket.id), slot)
    call('DEL', key('heirs', bucket.id, slot))
    bucket.slots = bucket.slots - 1
    serve_later(bucket)
  end
end

local function give_back_slots(request)
  for bucket, slot in pairs(request.slots or {}) do
    give_back(request, bucket_of(bucket), slot)
  end
  request.slots, changed[request.id] = {}, true
end

local function remove(request)
  stop_waiting(request)
  leave_keys(request)
  if request.unstarted then -- its worker is gone, and may have started it a moment ago
    stamp(request, now, now)
  end
  give_back_slots(request)
  if request.stuck then
    call('SREM', key('stuck'), request.id)
  end
  call('SREM', key('owned', request.worker), request.id)
  requests[request.id], changed[request.id] = false, true
end

local function refuse(request, why, seconds)
  tell(request, why, seconds)
  remove(request)
end

-- `queue` is the id of the bucket where it waits, or 'claims'.
local function wait(request, cause, queue)
  if queue ~= request.last_queue then
    request.last_queue, request.queues = queue, (request.queues or 0) + 1
  end
  if not request.cause then
    request.began_waiting = now
    for _, id in ipairs(request.ancestors) do
      call('SADD', key('below', id), request.id)
    end
  end
  note_wait(request, cause)
  if #request.ancestors > 0 and deadlocked(request, {}) then
    return refuse(request, 'cycle')
  end
  if request.yields or (request.reserves and cause == 'slots') then
    set_alarm(request, now + RECHECK)
  end
  if request.parked then
    set_alarm(request, gives_up_at(request, request.needs[request.parked]))
  end
end

-- Why this limit will not admit the request in time, and when it might.
local function refusal(request, need, bucket, when)
  if bucket.open_until > now then
    return 'down', bucket.open_until - now
  end
  local paused = not need.max_wait and bucket.paused_until > now + MAX_PAUSE
  if when > now and (paused or when > gives_up_at(request, need)) then
    return 'slow', when - now
  end
end

-- Queues the request at the first limit that does not admit it, or refuses it. Its needs are in the
-- order in which every request reserves them. `turns` has the buckets where it need not queue.
local function limits_admit(request, turns, keeps)
  for index, need in ipairs(request.needs) do
    local bucket = bucket_of(need.bucket)
    local when = admits_at(bucket, need, need.cost)
    local why, seconds = refusal(request, need, bucket, when)
    if why then
      refuse(request, why, seconds)
      return false
    end
    local slot, borrows = inherited(request, bucket)
    local no_slot = not borrows and not has_slot(bucket, need)
    -- A request of release 0.1.0 never reserves, so two limits would pass it to and fro for ever.
    local has_turn = borrows or turns[bucket.id] or (request.cause and not request.needs_sorted)
    if when > now or no_slot or (bucket.waiters > 0 and not has_turn) then
      join_queue(request, index, bucket)
      if slot then
        call('RPUSH', key('heirs', bucket.id, slot), request.id)
        if when > now then -- the next in turn may be waiting for a slot
          set_alarm(request, when)
        end
      end
      if not keeps then
        leave_keys(request)
      elseif index > 1 and not all_slots(need, waits_for_nested) then
        request.reserves = true
        for earlier = 1, index - 1 do
          reserve(bucket_of(request.needs[earlier].bucket), request.id, request.needs[earlier].cost)
        end
      end
      wait(request, not no_slot and need.rate and 'rate' or 'slots', bucket.id)
      return false
    end
  end
  return true
end

local function lane_in_the_way(request)
  for _, lane in ipairs(request.opposes) do
    local _, head = first(key('lane', lane))
    if head and head < (tonumber(request.order) or NEVER) then
      return lane
    end
  end
end

-- Waits in the queues of its keys, unless it is first there.
local function keys_admit(request, yielded, keeps)
  local lane, holder, ahead
  if #request.ancestors > 0 then
    holder = blockers(request)[1]
    ahead = holder or waiter_to_yield_to(request)
  else
    lane = lane_in_the_way(request)
  end
  if not request.order and (lane or ahead or keeps) then
    enter_keys(request, count())
  end
  if lane then
    request.behind = lane
    call('ZADD', key('behind', lane), request.order, request.id)
  elseif ahead then
    request_of(ahead).followed, changed[ahead], request.yields = true, true, not holder or nil
    if not (yielded and call('LPOS', key('followers', ahead), request.id)) then
      call('RPUSH', key('followers', ahead), request.id)
    end
  else
    return true
  end
  wait(request, 'claims', 'claims')
  return false
end

-- Grant the request, or put it where it must wait. `turn` is the bucket that has just called it.
local function try(request, turn)
  changed[request.id] = true
  local turns, yielded = leave_queue(request), request.yields
  turns[turn or ''], request.yields = true, nil
  local keeps = request.needs_sorted and (request.queues or 0) >= FREE_QUEUES
  local admitted
  if keeps then
    admitted = keys_admit(request, yielded, keeps) and limits_admit(request, turns, keeps)
  else
    admitted = limits_admit(request, turns, keeps) and keys_admit(request, yielded, keeps)
  end
  if admitted then
    grant(request)
    request.token = count()
    tell(request, 'granted', request.token, request.waited)
  end
end

-- Call the next waiter, if the limit admits it.
local function serve(bucket)
  while bucket.waiters > 0 do
    local request = waiter_at(bucket, next_batch(bucket), 0)
    local need = request.needs[request.parked]
    local when = admits_at(bucket, need, need.cost)
    local admits = when <= now and has_slot(bucket, need)
    if not admits and not refusal(request, need, bucket, when) then
      if bucket.reserved_slots > 0 then -- to have the reservations checked
        set_alarm(request, now + RECHECK)
      end
      return set_alarm(request, when > now and when or NEVER)
    elseif not (admits and put_last_if_late(bucket, request)) then
      turn_taken(bucket, request.batch)
      return try(request, bucket.id) -- leaving the queue has the bucket served again
    end
  end
end

-- Offer a slot that has come back to the descendants that wait to borrow it.
local function lend(bucket, slot)
  local heirs, users = key('heirs', bucket.id, slot), #users_of(bucket, slot)
  for _ = 1, call('LLEN', heirs) do
    if #users_of(bucket, slot) > users then
      return
    end
    local borrower = request_of(call('LPOP', heirs))
    if borrower and borrower.parked and borrower.needs[borrower.parked].bucket == bucket.id then
      try(borrower)
    end
  end
end

local function take(queue)
  queue.done = queue.done + 1
  return queue[queue.done]
end

local function finish()
  while true do
    if to_try.done < #to_try then
      local request = request_of(take(to_try))
      if request and not request.token then
        try(request)
      end
    elseif to_lend.done < #to_lend then
      lend(unpack(take(to_lend)))
    elseif to_serve.done < #to_serve then
      serve(take(to_serve))
    else
      return
    end
  end
end
