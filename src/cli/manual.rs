//! Generates the shell completions and the man page from clap's definition of the command line.

use super::Cli;
use super::output::print;
use anyhow::Result;
use clap::CommandFactory;
use clap_mangen::Man;

/// Print the completions for a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cachelens completions bash > /etc/bash_completion.d/cachelens")]
pub struct CompletionsArgs {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

/// Print the man page
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  cachelens man | man -l -\n  cachelens man > /usr/local/share/man/man1/cachelens.1"
)]
pub struct ManArgs;

pub fn completions(args: CompletionsArgs) -> Result<()> {
    let mut text = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "cachelens", &mut text);
    print(str::from_utf8(&text)?)
}

/// Prints one man page, with a section for each command.
pub fn man() -> Result<()> {
    let mut root = Cli::command().disable_help_subcommand(true);
    let mut page = Vec::new();
    root.build();
    let root_man = Man::new(root.clone());
    for section in [
        Man::render_title,
        Man::render_name_section,
        Man::render_synopsis_section,
        Man::render_description_section,
        Man::render_options_section,
    ] {
        section(&root_man, &mut page)?;
    }
    let mut text = String::from_utf8(page)?;
    // This escapes help text for roff, and turns filling off (`.nf`) so that its lines stay as they are.
    let verbatim = |help: String| {
        format!(
            ".PP\n.nf\n\\&{}\n.fi\n",
            help.replace('\\', "\\e").replace('-', "\\-").replace('\n', "\n\\&")
        )
    };
    text.extend(root.get_after_help().map(|help| verbatim(help.to_string())));
    let commands =
        root.get_subcommands().flat_map(|command| std::iter::once(command).chain(command.get_subcommands()));
    for command in commands.filter(|command| !command.is_hide_set() && command.get_name() != "help") {
        let (man, mut part) = (Man::new(command.clone()), Vec::new());
        for section in
            [Man::render_description_section, Man::render_synopsis_section, Man::render_options_section]
        {
            section(&man, &mut part)?;
        }
        text += &format!(
            ".SH \"{}\"\n{}",
            command.get_bin_name().unwrap_or_default().to_uppercase(),
            String::from_utf8(part)?.replace("\n.SH ", "\n.SS ")
        );
        text.extend(command.get_after_help().map(|help| verbatim(help.to_string())));
    }
    print(&text)
}
