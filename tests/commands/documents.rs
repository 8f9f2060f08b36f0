//! What the README and the help text tell people to run.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::assert_mentions;
use crate::support::process::{BINARY, Daemon, run, run_with_input};

/// `cargo test` builds the examples beside the binary.
fn example(name: &str) -> PathBuf {
    let path = Path::new(BINARY).with_file_name("examples").join(name);
    assert!(path.exists(), "run `cargo build --examples` first, or all of `cargo test`");
    path
}

#[test]
fn the_readmes_commands_move_a_file_through_a_node() {
    let (node, directory) = (Daemon::serve(&[]), tempfile::TempDir::new().unwrap());
    let readme = include_str!("../../README.md");
    fs::write(directory.path().join("README.md"), readme).unwrap();
    let commands = readme
        .lines()
        .filter_map(|line| line.strip_prefix("cargo run --release -- "))
        .filter(|line| !line.starts_with("serve"));
    let mut count = 0;
    for arguments in commands {
        let words = arguments.split('#').next().unwrap().split_whitespace();
        run_with_input(
            Command::new(BINARY)
                .args(words)
                .args(["--node", &node.address])
                .current_dir(&directory),
            b"",
        )
        .ok();
        count += 1;
    }
    assert!(count >= 2 && fs::read_to_string(directory.path().join("copy.md")).unwrap() == readme);
}

#[test]
fn the_help_of_every_command_has_an_example() {
    let help = run(&["--help"]).out;
    let listed =
        help.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    let commands: Vec<_> = listed
        .filter(|line| !line.starts_with("   "))
        .filter_map(|line| line.split_whitespace().next())
        .filter(|&name| name != "help")
        .collect();
    assert_eq!(commands.len(), 12);
    for command in commands {
        assert_mentions(
            run(&[command, "--help"]).out.split("Example").nth(1).unwrap_or(command),
            &format!("blockwire {command}"),
        );
        assert_mentions(
            include_str!("../../docs/command-line.md"),
            &format!("blockwire {command}"),
        );
    }
}

#[test]
fn the_word_count_equals_a_plain_count_of_the_same_words() {
    let (directory, mut random) = (tempfile::TempDir::new().unwrap(), fastrand::Rng::with_seed(1));
    let (mut counts, mut files) = (BTreeMap::<String, usize>::new(), Vec::new());
    for (name, words) in [("large", 700_000), ("empty", 0), ("small", 10)] {
        let mut text = String::new();
        for _ in 0..words {
            let word = format!("wört{}", random.u16(..) >> random.u8(..16));
            text.extend([[" ", "\r\n", "\t\t"][random.usize(..3)], &word]);
            *counts.entry(word).or_default() += 1;
        }
        files.push(directory.path().join(name));
        fs::write(directory.path().join(name), text).unwrap();
    }
    let expected: String =
        counts.iter().map(|(word, count)| format!("{count:7} {word}\n")).collect();
    assert!(
        run_with_input(Command::new(example("word_count")).args(files), b"").ok()
            == expected.as_bytes()
    );
}

#[test]
fn the_short_examples_run() {
    let output = |name| run_with_input(&mut Command::new(example(name)), b"").out;
    assert_mentions(output("messages"), "12 squared is 144");
    assert_mentions(output("futures"), "rdd_0_1: or not");
}
