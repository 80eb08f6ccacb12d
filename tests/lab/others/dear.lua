-- HAProxy's dear route.
-- luacheck: read globals core

core.register_action("work", { "http-req" }, function()
    local x = 1
    for _ = 1, 40000 do
        x = (x * 75 + 74) % 65537
    end
    return x and nil
end)
