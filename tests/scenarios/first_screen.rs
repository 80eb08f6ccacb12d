//! Planted incidents, whose cause must be on the first screen of one command.

use crate::support::{Desk, fixture};
use anyhow::{Context, Result, ensure};
use lab::{Cpus, Key, Kind, Load, Server, Setup};

crate::scenarios! {
    a_deploy_is_traced_to_its_function_and_its_regex: [Alone, Root, Nginx, TwoCpus],
    a_storm_of_handshakes_makes_the_headline: [Alone, Root, Nginx, TwoCpus],
    a_rare_stall_is_named_with_its_function: [Alone, Root, Nginx, TwoCpus, X86],
    only_code_of_the_proxys_own_is_blamed: [Alone, Root, Pingora, TwoCpus],
    colour_is_for_terminals_and_yields_to_no_color: [Script],
}

/// Runs a command that prints a report, and checks that the report fits one screen.
fn screen(desk: &Desk, line: &str) -> Result<String> {
    let text = desk.run(line)?;
    ensure!(text.lines().count() <= 40 && text.lines().all(|line| line.chars().count() <= 100), "{text}");
    Ok(text)
}

/// The sentences before a report's first table, on one line.
fn findings(text: &str) -> String {
    text.split("\n\n").next().unwrap_or_default().replace('\n', " ")
}

/// The rows of the table whose title starts with these words.
fn rows<'t>(text: &'t str, title: &str) -> Vec<&'t str> {
    let after_head = text.lines().skip_while(|line| !line.starts_with(title)).skip(2);
    after_head.take_while(|line| !line.is_empty()).map(str::trim).collect()
}

/// The place of some text in the lab's Lua source, as `planted.lua:LINE`.
fn planted_line(code: &str) -> Result<String> {
    let index = include_str!("../lab/fl1/planted.lua").lines().position(|line| line.contains(code));
    Ok(format!("planted.lua:{}", index.context("the lab has changed")? + 1))
}

fn a_deploy_is_traced_to_its_function_and_its_regex(desk: &Desk) -> Result<()> {
    for kind in [Kind::Fl1, Kind::Fl1Interpreted] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        let _load = Load::start(&server, &[("/api", 8), ("/ping", 1)], 120)?;
        let record =
            |file| screen(desk, &format!("record -F 499 -d 3s -p {} --force -o {file}", server.pid()));
        record("old.clens")?;
        lab::get(server.address, "zone1.example", "/deploy")?;
        let report = record("new.clens")?;
        let blamed = rows(&report, "Code to blame");
        let has_row = |words: [&str; 2]| blamed.iter().any(|row| words.iter().all(|word| row.contains(word)));
        assert!(has_row(["screen_request", "a regex"]), "{report}");
        if kind == Kind::Fl1Interpreted {
            assert!(has_row(["screen_request", &planted_line("ngx.re.find")?]), "{report}");
            assert!(has_row(["digest", &planted_line("text:byte(index)")?]), "{report}");
        }

        let text = desk.run("compare old.clens new.clens")?;
        let text = Vec::from_iter(text.lines().take(40)).join("\n");
        let changed = rows(&text, "Functions that changed").join("\n");
        assert!(findings(&text).contains("/api got dearer"), "{text}");
        for words in ["sign_request", "digest", "screen_request", "a regex"] {
            assert!(changed.contains(words), "{words}: {text}");
        }
        // A verdict must not hang on the order in which a shell lists files.
        desk.fails("compare new.clens old.clens --policy fl2-on-gen13", 2, &["--baseline", "--by"])?;
    }
    Ok(())
}

fn a_storm_of_handshakes_makes_the_headline(desk: &Desk) -> Result<()> {
    let server = Setup { tls: Some(Key::Rsa), ..Setup::new(Kind::Fl1, 1, Cpus::Last) }.start()?;
    let secure = server.secure.context("no TLS")?;
    let [report, top] = std::thread::scope(|scope| {
        let looking = scope.spawn(|| {
            let report = screen(desk, &format!("record -d 2s -p {}", server.pid()))?;
            anyhow::Ok([report, desk.run(&format!("top -d 2500ms -p {}", server.pid()))?])
        });
        while !looking.is_finished() {
            lab::h2load(secure, "--h1 -c 250", &["/ping"], 250)?;
        }
        looking.join().expect("it does not panic")
    })?;
    assert!(findings(&report).contains("of its CPU time on TLS handshakes"), "{report}");
    assert!(top.contains("CPU: TLS handshakes"), "{top}");
    let share =
        |row: &&str| row.split_whitespace().find_map(|word| word.strip_suffix('%')?.parse::<f64>().ok());
    let whole: f64 = rows(&report, "CPU time of").iter().filter_map(share).sum();
    assert!((whole - 100.0).abs() < 0.01, "{report}");

    // The recording took a name of its own, and the next command that the report gives works on it.
    let next = report.lines().last().and_then(|line| line.trim().strip_prefix("cachelens "));
    let next = next.filter(|line| line.starts_with("flamegraph nginx-2")).context(report.clone())?;
    desk.run(next)?;
    assert!(desk.read("flamegraph.svg")?.contains("ngx_ssl_handshake"));
    Ok(())
}

fn a_rare_stall_is_named_with_its_function(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    let _load = Load::start(&server, &[("/api", 8)], 120)?;
    let _stalls = Load::with_pause(&server, &[("/stall", 1)], 120, Some(300))?;
    let report = screen(desk, &format!("record -d 3s -p {}", server.pid()))?;
    let said = findings(&report);
    assert!(
        said.starts_with("Requests for /stall hold their worker") && said.contains("in rebuild_index"),
        "{report}"
    );
    assert!(report.trim_end().ends_with("--route /stall"), "{report}");
    Ok(())
}

fn only_code_of_the_proxys_own_is_blamed(desk: &Desk) -> Result<()> {
    // Between tasks, a Pingora thread has only the frames of tokio's scheduler, so those are charged.
    let in_pingora = ["pingora", "fl2", "tokio::runtime"];
    for (kind, own) in [(Kind::Fl1, &["ngx_", ".lua:"][..]), (Kind::Fl2, &in_pingora)] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        let _load = Load::start(&server, &[("/api", 8), ("/static", 2)], 120)?;
        screen(desk, &format!("record --budget off -F 999 -d 2s -p {} --force -o a.clens", server.pid()))?;
        let report = desk.run("report --full a.clens")?;
        let blamed = &rows(&report, "Code to blame")[..5];
        assert!(blamed.iter().all(|row| own.iter().any(|part| row.contains(part))), "{blamed:#?}");
        assert!(blamed.iter().all(|row| !row.contains("spin_") && !row.contains("uprobe")), "{blamed:#?}");
        assert!(blamed.iter().any(|row| row.contains("(kernel)")), "{blamed:#?}");
    }
    Ok(())
}

fn colour_is_for_terminals_and_yields_to_no_color(desk: &Desk) -> Result<()> {
    let line = format!("report {}", fixture("v1-watch.clens"));
    let on_terminal = |no_color: &str| {
        let mut script = std::process::Command::new("script");
        script.args(["-qec", &format!("{} {line} 2>/dev/null", crate::support::CACHELENS), "/dev/null"]);
        lab::output(script.env("TERM", "xterm").env("NO_COLOR", no_color).stdin(std::process::Stdio::null()))
    };
    let plain = screen(desk, &line)?;
    assert!(on_terminal("")?.contains("\x1b[1m") && !plain.contains('\x1b'));
    assert_eq!(on_terminal("1")?.replace('\r', ""), plain);
    Ok(())
}
