vcl 4.1;

backend origin {
    .host = "@ORIGIN@";
}

sub vcl_recv {
    if (req.url ~ "^/dear") {
        # The text grows to 8,192 letters, and each is then matched twice.
        set req.http.x-text = regsuball("abcdefghabcdefgh", ".", "aaaaaaaaaaaaaaaa");
        set req.http.x-text = regsuball(req.http.x-text, ".", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa");
        set req.http.x-text = regsuball(regsuball(req.http.x-text, ".", "b"), ".", "");
    }
    return (pass);
}
