-- Writes records and keeps the index of claims in step, each unless another version is in its way.
-- KEYS, two for each write: the record, and its shard's index.
-- ARGV, five for each: the value, its lifetime in ms, when it is listed from, and two tokens that
-- it may replace. The last three may be empty.
-- Returns for each write: nil if it was made, else the value in its way, or 0 if that is large.
local LARGE = 16384
local replies = {}
for write = 1, #KEYS / 2 do
  local record, index = KEYS[2 * write - 1], KEYS[2 * write]
  local value, lifetime, listed_from, over, also_over = unpack(ARGV, 5 * write - 4, 5 * write)
  -- Lua copies and hashes all that it reads, while Redis serves nobody else.
  local held = redis.call('GETRANGE', record, '0', '16383')
  local token = #held >= 17 and string.sub(held, 2, 17)
  if held == '' or token == over or token == also_over or token == string.sub(value, 2, 17) then
    redis.call('SET', record, value, 'PX', lifetime)
    if listed_from == '' then
      redis.call('ZREM', index, record)
    else
      redis.call('ZADD', index, listed_from, record)
    end
    replies[write] = false
  else
    replies[write] = #held < LARGE and held or 0
  end
end
return replies
