-- The queue at a limit, as in toolweave/_scheduling/turns.py: whose turn is next?
--
-- Turns at a limit alternate between the oldest batch and the one with the fewest calls waiting.
-- A batch's score in `turns` is when it began, in microseconds, plus this if it cannot finish.
local LATE = 4e15

-- Entries of `sizes` with equal scores sort by name, so the name starts with the batch's age.
local function size_entry(bucket, batch)
  local began = tonumber(call('ZSCORE', key('turns', bucket.id), batch))
  return began and began < LATE and string.format('%016.0f', began) .. batch
end

local function resize(bucket, batch)
  local entry = size_entry(bucket, batch)
  local size = call('ZCARD', key('parked', bucket.id, batch))
  if entry and size > 0 then
    call('ZADD', key('sizes', bucket.id), size, entry)
  elseif entry then
    call('ZREM', key('sizes', bucket.id), entry)
  end
  if size == 0 then
    call('ZREM', key('turns', bucket.id), batch)
  end
end

local function next_batch(bucket)
  while bucket.smallest_is_next do
    local entry = first(key('sizes', bucket.id))
    if not entry then
      break
    elseif entry == size_entry(bucket, string.sub(entry, 17)) then
      return string.sub(entry, 17)
    end
    call('ZREM', key('sizes', bucket.id), entry)
  end
  return (first(key('turns', bucket.id)))
end

-- The waiter of a batch at this rank, from 0. An entry is its place in line, then its id.
local function waiter_at(bucket, batch, rank)
  local entry = call('ZRANGE', key('parked', bucket.id, batch), rank, rank)[1]
  return request_of(string.sub(entry, #meta.count + 1))
end

-- How long the batch of this first waiter would take to finish, if it had every turn from now on.
local function seconds_needed(bucket, request)
  local calls = call('ZCARD', key('parked', bucket.id, request.batch))
  local need, last = request.needs[request.parked], waiter_at(bucket, request.batch, -1)
  local cost = math.min(need.cost, last.needs[last.parked].cost)
  local each = math.min(request.expected, last.expected or 0)
  local last_start = each * (calls - 1) / (need.concurrency or NEVER)
  if need.rate then
    local soon = admits_at(bucket, need, math.min(math.min(calls, LOOKAHEAD) * cost, need.rate))
    local windows = math.ceil(calls * cost / need.rate - 1e-9)
    last_start = math.max(last_start, soon - now, (windows - 1) * need.per)
  end
  local had_turn = request.batch == bucket.last_turn or request.batch == bucket.turn_before
  return math.max(last_start + each, request.priority) * (had_turn and 1 or DEADLINE_MARGIN)
end

local function turn_taken(bucket, batch)
  bucket.last_turn, bucket.turn_before = batch, bucket.last_turn
  bucket.smallest_is_next = not bucket.smallest_is_next
end

-- Puts the request's batch last if it cannot finish by its deadline. Returns whether it did.
local function put_last_if_late(bucket, request)
  local turns = key('turns', bucket.id)
  local entry = request.due and call('ZCARD', turns) > 1 and size_entry(bucket, request.batch)
  if entry and now + seconds_needed(bucket, request) > request.due then
    call('ZREM', key('sizes', bucket.id), entry)
    call('ZINCRBY', turns, digits(LATE), request.batch)
    return true
  end
end
