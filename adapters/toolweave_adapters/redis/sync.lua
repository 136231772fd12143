-- One message from one worker: it renews the worker's lease, and reports what has changed.
--
-- A server that has restarted, or taken over from another, may have lost any of its state while
-- calls still run under it. It therefore begins a new epoch, and grants nothing for one lease.
-- Meanwhile workers restore what they hold; one that cannot has stopped its calls by the end.

local message = cjson.decode(ARGV[1])
local worker = message.worker

local function evict(name)
  for _, id in ipairs(call('SMEMBERS', key('owned', name))) do
    remove(request_of(id))
  end
end

-- Leases are on the server's own clock, so those under way go back with it.
local ended = microseconds / 1e6
if step_back > 0 then
  for _, name in ipairs(call('ZRANGE', key('workers'), 0, -1)) do
    call('ZINCRBY', key('workers'), -step_back / 1e6, name)
  end
end
if meta.server ~= message.server then
  -- With nothing stored, only a worker that knew an earlier epoch can tell a loss from a first use.
  local young = message.uptime < message.lease
  local since = now - message.uptime
  if not young and (meta.server or message.epoch) then
    since = now
  end
  meta.server, meta.epoch, meta.opens = message.server, count(), since + message.lease
  meta.shut, ended = true, '+inf'
end
for _, name in ipairs(call('ZRANGEBYSCORE', key('workers'), '-inf', ended)) do
  evict(name)
  call('ZREM', key('workers'), name)
  call('HDEL', key('sequence'), name)
end
if meta.shut and now >= meta.opens then
  meta.shut = nil
  for _, id in ipairs(call('LRANGE', key('early'), 0, -1)) do
    table.insert(to_try, id)
  end
  call('DEL', key('early'))
end

local function admit(request)
  request.worker, request.waited = worker, {}
  request.batch_began = now - (request.batch_age or 0)
  request.due = request.time_left and now + request.time_left
  requests[request.id], changed[request.id] = request, true
  call('SADD', key('owned', worker), request.id)
end

local function poke(request)
  request.alarm, changed[request.id] = nil, true
  if meta.shut then
    set_alarm(request, meta.opens)
  elseif request.yields then
    try(request)
  elseif request.parked then
    serve_later(bucket_of(request.needs[request.parked].bucket))
    finish()
    if request.parked and (#request.ancestors > 0 or request.reserves) then
      try(request)
    end
    local last = request.parked and gives_up_at(request, request.needs[request.parked]) or NEVER
    if last <= now then
      refuse(request, 'slow')
    else
      set_alarm(request, last)
    end
  end
end

local function wait_for_opening(request)
  for _, need in ipairs(request.needs) do
    if gives_up_at(request, need) < meta.opens then
      return refuse(request, 'starting', meta.opens - now)
    end
  end
  request.waited[request.enters[1] and 'claims' or 'rate'] = meta.opens - now
  call('RPUSH', key('early'), request.id)
  set_alarm(request, meta.opens)
end

-- What the service said. A request that lingers says it before its release, and again then.
local function report(request, op)
  if request.reported then
    return
  end
  request.reported = true
  for _, need in ipairs(request.needs) do
    local bucket = bucket_of(need.bucket)
    if op.retry_after then
      bucket.paused_until = math.max(bucket.paused_until, now + op.retry_after)
    end
    if op.healthy ~= nil and need.breaker then
      bucket.failures = op.healthy and 0 or bucket.failures + 1
      bucket.open_until = bucket.failures >= need.breaker and now + need.cooldown or 0
      if not op.healthy then
        bucket.keep_until = math.max(bucket.keep_until, now + 2 * need.cooldown)
      end
    end
    serve_later(bucket)
  end
end

-- A message is sent again if its reply is lost, so each of these may meet its own effect.
local operations = {}

function operations.acquire(op, request)
  if request and request.token then
    tell(request, 'granted', request.token, request.waited)
  elseif request then
    poke(request)
  else
    admit(op)
    if meta.shut then
      wait_for_opening(op)
    else
      try(op)
    end
  end
end

function operations.restore(op)
  if meta.shut then
    admit(op)
    grant(op)
  else
    tell({id = op.id, worker = worker}, 'lost')
  end
end

function operations.update(op, request)
  if not request then
    return
  end
  if not request.token then
    return poke(request)
  end
  if op.ago and request.unstarted then
    stamp(request, now - op.ago, NEVER)
  end
  if op.stuck and not request.stuck then
    request.stuck, changed[request.id] = now, true
    call('SADD', key('stuck'), request.id)
  end
  if op.lingers then
    report(request, op)
    give_back_slots(request)
  end
end

function operations.release(op, request)
  if request then
    if request.unstarted then
      stamp(request, op.ago and now - op.ago, now)
    end
    report(request, op)
    remove(request)
  end
end

-- Who has what a waiting request needs, for the log. Up to ten are named.
function operations.explain(op, request)
  if not request or not request.cause then
    return
  end
  local need, holders, labels = request.needs[request.parked or 0], {}, {}
  if not need then
    holders = blockers(request)
    holders[1] = holders[1] or request.behind and first(key('lane', request.behind))
  elseif request.cause == 'slots' then
    for _, users in ipairs(call('HVALS', key('slots', need.bucket))) do
      table.insert(holders, table.remove(cjson.decode(users)))
    end
    for id in pairs(bucket_of(need.bucket).reserved) do
      table.insert(holders, id)
    end
  end
  for index = 1, math.min(#holders, 10) do
    local holder = request_of(holders[index])
    labels[index] = holder and holder.label or holders[index]
  end
  tell(request, 'held_by', request.cause, need and need.bucket or false, labels)
end

-- A start from before this epoch.
function operations.recount(op)
  set_start(op.id, op.need, now - op.ago + MARGIN * op.need.per)
end

local function give_up_behind_stuck()
  local function long_stuck(id)
    return (request_of(id).stuck or NEVER) + STOP_GRACE <= now
  end
  for _, id in ipairs(call('SMEMBERS', key('owned', worker))) do
    local request = request_of(id)
    if request.cause and request.began_waiting + STOP_GRACE <= now then
      if held_back_by(request, long_stuck) then
        refuse(request, 'stuck')
      end
    end
  end
end

local last = tonumber(call('HGET', key('sequence'), worker))
-- An older message, delayed on a connection that was given up, must not undo a newer one.
local heard = message.number > (last or 0) and (last ~= nil or message.joins == true)
if heard then
  if message.joins then
    evict(worker)
  end
  call('HSET', key('sequence'), worker, message.number)
  call('ZADD', key('workers'), microseconds / 1e6 + message.lease, worker)
  for _, op in ipairs(message.operations) do
    finish()
    operations[op.kind](op, request_of(op.id))
  end
  if message.impatient and call('EXISTS', key('stuck')) == 1 then
    finish()
    give_up_behind_stuck()
  end
end
finish()
store()

for name, events in pairs(news) do
  if name ~= worker then
    call('RPUSH', key('inbox', name), cjson.encode(events))
    call('PEXPIRE', key('inbox', name), math.ceil(2000 * message.lease))
  end
end
local opens_in = meta.shut and meta.opens - now
return cjson.encode({heard = heard, epoch = meta.epoch, opens_in = opens_in, news = news[worker]})
