-- Writes a record and keeps the index of claims in step, unless another version is in the way.
-- KEYS: the record, its shard's index.
-- ARGV: the value, its lifetime in ms, when it is listed from ('' for never), up to two tokens to replace.
-- Returns the value that is in the way, or nil.
--
-- It reads first, so that a full Redis, which refuses SET NX outright, still replays.
local held = redis.call('GET', KEYS[1])
if held then
  local token = string.sub(held, 2, 17)
  if token ~= ARGV[4] and token ~= ARGV[5] and token ~= string.sub(ARGV[1], 2, 17) then
    return held
  end
end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
if ARGV[3] == '' then
  redis.call('ZREM', KEYS[2], KEYS[1])
else
  redis.call('ZADD', KEYS[2], ARGV[3], KEYS[1])
end
return false
