-- Keeps LuaJIT in one state in which Lua frames are easily lost. Argument: the state.

local function in_helper()
    local sum = 0
    for i = 1, 1e5 do
        sum = sum + math.floor(i / 3)
    end
    return sum
end

local function in_comparator()
    local list = {}
    for i = 1, 500 do
        list[i] = i * 7919 % 503
    end
    table.sort(list, function(a, b)
        return a < b
    end)
end

local function in_collector()
    for i = 1, 1e4 do
        _G.garbage = { tostring(i) }
    end
end

local function after_flush()
    jit.flush()
    local x = 1
    for _ = 1, 2e7 do
        x = (x * 75 + 74) % 65537
    end
    return x
end

local states = { helper = in_helper, comparator = in_comparator, collector = in_collector, flush = after_flush }
while os.clock() < 60 do
    states[arg[1]]()
end
