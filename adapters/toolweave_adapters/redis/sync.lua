-- One message from one worker: it renews the worker's lease, and reports what has changed.
--
-- A server that has restarted, or taken over from another, may have lost any of its state while
-- calls still run under it. It therefore begins a new epoch, and grants nothing for one lease.
-- Meanwhile workers restore what they hold; one that cannot has stopped its calls by the end.

local message = cjson.decode(ARGV[1])
local worker = message.worker

local function evict(name)
  for _, id in ipairs(call('SMEMBERS', key('owned', name))) do
    remove(ticket_of(id))
  end
end

local ended = now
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
    table.insert(woken, id)
  end
  call('DEL', key('early'))
end

local function admit(ticket)
  ticket.worker, ticket.waited = worker, {}
  tickets[ticket.id], changed[ticket.id] = ticket, true
  call('SADD', key('owned', worker), ticket.id)
end

local function poke(ticket)
  ticket.alarm, changed[ticket.id] = nil, true
  if meta.shut then
    ring(ticket, meta.opens)
  elseif ticket.parked then
    stir(bucket_of(ticket.needs[ticket.parked].bucket))
    finish()
    if ticket.parked and #ticket.ancestors > 0 then
      try(ticket)
    end
    local last = ticket.parked and deadline(ticket, ticket.needs[ticket.parked]) or NEVER
    if last <= now then
      refuse(ticket, 'slow')
    else
      ring(ticket, last)
    end
  end
end

local function wait_for_opening(ticket)
  for _, need in ipairs(ticket.needs) do
    if deadline(ticket, need) < meta.opens then
      return refuse(ticket, 'starting', meta.opens - now)
    end
  end
  ticket.waited[ticket.enters[1] and 'claims' or 'rate'] = meta.opens - now
  call('RPUSH', key('early'), ticket.id)
  ring(ticket, meta.opens)
end

local function report(ticket, op)
  for _, need in ipairs(ticket.needs) do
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
    stir(bucket)
  end
end

-- A message is sent again if its reply is lost, so each of these may meet its own effect.
local operations = {}

function operations.acquire(op, ticket)
  if ticket and ticket.token then
    tell(ticket, 'granted', ticket.token, ticket.waited)
  elseif ticket then
    poke(ticket)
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

function operations.update(op, ticket)
  if not ticket then
    return
  end
  if not ticket.token then
    return poke(ticket)
  end
  if op.ago and ticket.unstarted then
    stamp(ticket, now - op.ago, NEVER)
  end
  if op.stuck and not ticket.stuck then
    ticket.stuck, changed[ticket.id] = now, true
    call('SADD', key('stuck'), ticket.id)
  end
end

function operations.release(op, ticket)
  if ticket then
    if ticket.unstarted then
      stamp(ticket, op.ago and now - op.ago, now)
    end
    report(ticket, op)
    remove(ticket)
  end
end

-- A start from before this epoch.
function operations.recount(op)
  set_start(op.id, op.need, now - op.ago + MARGIN * op.need.per)
end

local function give_up_behind_stuck()
  local function long_stuck(id)
    return (ticket_of(id).stuck or NEVER) + PATIENCE <= now
  end
  for _, id in ipairs(call('SMEMBERS', key('owned', worker))) do
    local ticket = ticket_of(id)
    if ticket.cause and ticket.began_waiting + PATIENCE <= now then
      if held_back_by(ticket, long_stuck) then
        refuse(ticket, 'stuck')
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
  call('ZADD', key('workers'), now + message.lease, worker)
  for _, op in ipairs(message.operations) do
    finish()
    operations[op.kind](op, ticket_of(op.id))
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
