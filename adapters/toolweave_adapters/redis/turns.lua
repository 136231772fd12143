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

-- When a batch's waiters could all be done, if they had the limit to themselves.
local function finishes_at(bucket, request)
  local calls = call('ZCARD', key('parked', bucket.id, request.batch))
  local need, last = request.needs[request.parked], waiter_at(bucket, request.batch, -1)
  local cost = math.min(need.cost, last.needs[last.parked].cost)
  local seconds = math.min(request.expected, last.expected or 0) * DEADLINE_MARGIN
  local done = now + seconds * math.ceil(calls / (need.concurrency or calls))
  if need.rate then
    local soonest = admits_at(bucket, need, math.min(math.min(calls, LOOKAHEAD) * cost, need.rate))
    local windows = math.ceil(calls * cost / need.rate - 1e-9)
    done = math.max(done, soonest + seconds, now + (windows - 1) * need.per + seconds)
  end
  return done
end

-- Puts the request's batch last if it cannot finish by its deadline. Returns whether it did.
local function put_last_if_late(bucket, request)
  local turns = key('turns', bucket.id)
  local entry = request.due and call('ZCARD', turns) > 1 and size_entry(bucket, request.batch)
  if entry and finishes_at(bucket, request) > request.due then
    call('ZREM', key('sizes', bucket.id), entry)
    call('ZINCRBY', turns, digits(LATE), request.batch)
    return true
  end
end
