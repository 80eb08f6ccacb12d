//! The live view in a real terminal, and the rest of what makes the command line feel native.

use crate::support::{CACHELENS, Desk, route, until};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Running, Server, output};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

crate::scenarios! {
    it_sorts_filters_pauses_saves_and_resizes: [Root, Nginx, Tmux],
    every_exit_gives_the_terminal_back: [Root, Nginx, Tmux],
    a_closed_pipe_ends_it_quietly: [Root, Nginx],
    the_man_page_and_completions_cover_every_command: [Man],
}

/// A shell in a terminal of 80 by 24, on a tmux server of its own.
struct Terminal<'d>(&'d Desk);

impl<'d> Terminal<'d> {
    fn open(desk: &'d Desk) -> Result<Terminal<'d>> {
        let terminal = Terminal(desk);
        terminal.tmux(&[
            "-f",
            "/dev/null",
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "timeout --foreground 300 sh -i",
        ])?;
        Ok(terminal)
    }

    fn tmux(&self, words: &[&str]) -> Result<String> {
        output(Command::new("tmux").current_dir(self.0.path("")).args(["-u", "-S", "socket"]).args(words))
    }

    fn press(&self, keys: &[&str]) -> Result<()> {
        self.tmux(&[&["send-keys"], keys].concat()).map(drop)
    }

    fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p"]).unwrap_or_default()
    }

    fn shows(&self, wanted: impl Fn(&str) -> bool) -> Result<String> {
        until("the screen", || wanted(&self.screen())).with_context(|| self.screen())?;
        Ok(self.screen())
    }

    /// Starts `top`, and leaves its process id in the file `pid`.
    fn start_top(&self, before: &str, flags: &str) -> Result<()> {
        self.0.write("top.sh", format!("echo $$ >pid; {before} exec {CACHELENS} top {flags}"))?;
        self.press(&["clear; sh top.sh; echo status $?", "Enter"])
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        let _ = self.tmux(&["kill-server"]);
    }
}

fn first_route(screen: &str) -> &str {
    screen
        .lines()
        .skip_while(|line| !line.starts_with("route"))
        .nth(1)
        .and_then(|line| line.split(' ').next())
        .unwrap_or_default()
}

fn it_sorts_filters_pauses_saves_and_resizes(desk: &Desk) -> Result<()> {
    // As under sudo, the folder is not root's.
    std::os::unix::fs::chown(desk.path(""), Some(54_321), None)?;
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 4), ("/ping", 4), ("/wait", 8)], 200)?;
    let terminal = Terminal::open(desk)?;
    terminal.start_top("NO_COLOR=1", &format!("--budget off -p {}", server.pid()))?;
    let screen = terminal
        .shows(|screen| first_route(screen) == "/wait" && screen.contains("blocked on the origin"))?;
    assert!(
        ["cycles", "misses", "p99", "mostly", "q quit", "+/- budget"]
            .iter()
            .all(|word| screen.contains(word)),
        "{screen}"
    );
    let styled = terminal.tmux(&["capture-pane", "-p", "-e"])?;
    assert!(!styled.contains("[36m") && !styled.contains("[38;"), "{styled:?}");

    terminal.press(&["s", "s", "s", "s"])?;
    terminal.shows(|screen| {
        screen.contains("sort:name") && first_route(screen) == "/api" && screen.contains("score_request")
    })?;
    terminal.press(&["Down"])?;
    terminal.shows(|screen| screen.contains("/ping takes"))?;
    terminal.press(&["/", "W", "a", "Enter"])?;
    terminal.shows(|screen| first_route(screen) == "/wait" && !screen.contains("\n/api"))?;
    terminal.press(&["Escape"])?;
    terminal.shows(|screen| screen.contains("\n/api"))?;

    terminal.press(&["Space"])?;
    let paused = terminal.shows(|screen| screen.contains("PAUSED"))?;
    std::thread::sleep(Duration::from_millis(1200));
    assert_eq!(terminal.screen(), paused);
    terminal.press(&["w"])?;
    terminal.shows(|screen| screen.contains("saved top-1.clens"))?;
    let saved = desk.run("report top-1.clens")?;
    let words = |text: &str| {
        text.lines()
            .map(str::trim)
            .find(|line| line.starts_with("/api "))
            .map(|line| line.split_whitespace().map(String::from).collect::<Vec<_>>())
    };
    assert_eq!(
        words(&saved).context("no row")?[2..5],
        words(&paused).context("no row")?[1..4],
        "{saved}\n{paused}"
    );
    assert!(route(&desk.report("top-1.clens")?, "/wait").is_ok());

    terminal.press(&["Tab"])?;
    terminal.shows(|screen| {
        screen.contains(&server.process.family()[1].to_string()) && screen.contains("no CPU")
    })?;
    terminal.press(&["Tab"])?;
    terminal.shows(|screen| screen.contains("L3 domain"))?;
    // The smallest screen may have room for only the selected route.
    terminal.press(&["Tab", "Up"])?;
    for (width, height, is_wide) in [("40", 10, false), ("132", 43, true)] {
        terminal.tmux(&["resize-window", "-x", width, "-y", &height.to_string()])?;
        terminal.shows(|screen| {
            let footer = screen.lines().nth(height - 1).is_some_and(|line| line.starts_with("q quit"));
            footer && first_route(screen) == "/api" && screen.contains("mostly") == is_wide
        })?;
    }
    Ok(())
}

fn every_exit_gives_the_terminal_back(desk: &Desk) -> Result<()> {
    let (mut server, terminal) = (Server::start(Kind::Fl1, 1, Cpus::Any)?, Terminal::open(desk)?);
    let modes = || {
        let tty = terminal.tmux(&["display-message", "-p", "#{pane_tty}"])?;
        let settings = output(Command::new("stty").args(["-g", "-F", tty.trim()]))?;
        terminal
            .tmux(&["display-message", "-p", "#{alternate_on} #{cursor_flag}"])
            .map(|screen| screen + &settings)
    };
    let (before, flags) = (modes()?, format!("-p {}", server.pid()));
    let signal = |name: &str| {
        output(Command::new("sh").args(["-c", &format!("kill -{name} {}", desk.read("pid")?)])).map(drop)
    };
    for exit in ["q", "C-c", "C-z", "TERM", "HUP", "QUIT", "the target's"] {
        terminal.start_top("", &flags)?;
        terminal.shows(|screen| screen.contains("Waiting for requests"))?;
        assert_ne!(modes()?, before);
        match exit {
            "q" | "C-c" | "C-z" => terminal.press(&[exit])?,
            "the target's" => server.process.signal(libc::SIGTERM),
            name => signal(name)?,
        }
        if exit == "C-z" {
            terminal.shows(|screen| screen.contains("Stopped"))?;
            assert_eq!(modes()?, before, "while suspended");
            terminal.press(&["clear; fg; echo status $?", "Enter"])?;
            terminal.shows(|screen| screen.contains("Waiting for requests"))?;
            terminal.press(&["q"])?;
        }
        terminal.shows(|screen| screen.contains("status 0"))?;
        assert_eq!(modes()?, before, "after {exit}");
    }
    Ok(())
}

fn a_closed_pipe_ends_it_quietly(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/ping", 2)], 120)?;
    let mut command = desk.command(&format!("top --view workers -p {}", server.pid()));
    let mut top = Running::start(command.stdout(Stdio::piped()), Cpus::Any, libc::SIGKILL)?;
    let lines = BufReader::new(top.child.stdout.take().context("no output")?).lines();
    let text = lines.take(3).collect::<Result<String, _>>()?;
    assert!(text.starts_with("nginx: ") && text.contains("worker") && !text.contains('\x1b'), "{text}");
    assert!(top.wait(Duration::from_secs(30))?.success());
    Ok(())
}

fn the_man_page_and_completions_cover_every_command(desk: &Desk) -> Result<()> {
    desk.write("cachelens.1", desk.run("man")?)?;
    let shown = Command::new("man").args(["--warnings", "-l"]).arg(desk.path("cachelens.1")).output()?;
    assert_eq!(String::from_utf8_lossy(&shown.stderr), "");
    let (page, help) = (String::from_utf8_lossy(&shown.stdout), desk.run("--help")?);
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<_> = listed
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect();
    assert!(commands.contains(&"top"), "{help}");
    for name in commands {
        assert!(page.contains(&format!("CACHELENS {}", name.to_uppercase())), "{name}");
        assert!(desk.run(&format!("{name} --help"))?.contains("Examples:"), "{name}");
    }
    desk.write("complete.bash", desk.run("completions bash")?)?;
    let script = ". $0; COMP_WORDS=(cachelens top --bud); COMP_CWORD=2; _cachelens cachelens --bud top; echo ${COMPREPLY[@]}";
    assert_eq!(
        output(Command::new("bash").args(["-c", script]).arg(desk.path("complete.bash")))?,
        "--budget\n"
    );
    Ok(())
}
