-- Spends its time in known Lua functions. Arguments: the kind of work, and a file whose removal stops it.

local function three_parts(x)
    for _ = 1, 150000 do
        x = (x * 75 + 74) % 65537
    end
    return x
end

local function one_part(x)
    for _ = 1, 50000 do
        x = (x * 75 + 74) % 65537
    end
    return x
end

local function make_garbage()
    local kept = {}
    for i = 1, 5000 do
        kept[i % 100 + 1] = { i, tostring(i) }
    end
    return #kept
end

local function compare(a, b)
    return a % 1000 < b % 1000
end

local function sort_numbers(...)
    local numbers = { ... }
    for i = 1, 2000 do
        numbers[i] = i * 7919
    end
    table.sort(numbers, compare)
    return numbers[1]
end

local work = {}

function work.split()
    return three_parts(1) + one_part(1)
end

-- The order is random, because LuaJIT's own profiler samples on the kernel's tick and can fall into step with a cycle.
-- Each call is by name and is no tail call, because that profiler takes a function's name from its caller.
function work.mixed()
    local part = math.random(4)
    if part == 1 then
        return three_parts(1) + 1
    elseif part == 2 then
        return one_part(1) + 1
    elseif part == 3 then
        return make_garbage() + 1
    end
    return sort_numbers(1, 2) + 1
end

local in_coroutine = coroutine.wrap(function()
    while true do
        coroutine.yield(select(2, pcall(one_part, 1)))
    end
end)

function work.coroutine()
    return in_coroutine() + 1
end

local step = work[arg[1]]
while os.rename(arg[2], arg[2]) and os.clock() < 600 do
    step()
end
