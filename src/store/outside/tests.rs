//! Tests each form of outside figures, from its text to its values or to a policy's verdict.

use super::*;
use crate::analysis::compare::{Comparison, Side, Verdict};
use crate::model::{Meta, Recording, Window};
use crate::profiles::{Policy, Profiles};
use Verdict::{Fail, Inconclusive, Pass};

const GATE: &str = "min_runs = 3
    [[rule]]\nmetric = 'throughput'\nmin = '-5%'
    [[rule]]\nmetric = 'latency_p99'\nmax = '+15%'\n";

fn contents(text: impl AsRef<[u8]>) -> Result<Contents, String> {
    parse(text.as_ref(), "a.csv", None).map_err(|error| format!("{error:#}"))
}

/// Each figure's `config` label, metric and value.
fn values(text: impl AsRef<[u8]>) -> Result<Vec<(String, String, f64)>, String> {
    let described = |figure: OutsideFigure| {
        let config = figure.labels.get("config").map(|name| name.to_lowercase()).unwrap_or_default();
        Some((config, figure.metric, figure.amount?.value))
    };
    Ok(contents(text)?.figures.into_iter().filter_map(described).collect())
}

fn value_of(text: &str, metric: &str) -> f64 {
    let found = values(text).unwrap().into_iter().find(|(_, name, _)| name == metric);
    (1000.0 * found.unwrap_or_else(|| panic!("no {metric} in {text}")).2).round() / 1000.0
}

/// Compares a table's sides, as `--by config` does with no `--against`.
fn gate(table: &str, policy: &str) -> Result<Comparison, String> {
    let figures = contents(table)?.figures;
    let mut sides = Side { figures: figures.iter().collect(), ..Side::default() }.split("config").unwrap();
    let baseline = Side { is_default_baseline: true, ..sides.remove(0) };
    let policy = Policy::from_text(policy).unwrap();
    Comparison::new(&baseline, &sides, Some(&policy), &Profiles::load(None).unwrap())
        .map_err(|why| why.to_string())
}

fn verdict(table: &str, policy: &str) -> Verdict {
    gate(table, policy).unwrap().verdict.unwrap()
}

fn ratio(table: &str, metric: &str) -> f64 {
    let found = gate(table, GATE).unwrap().metrics.into_iter().find(|found| found.key.name == metric);
    (1000.0 * found.unwrap_or_else(|| panic!("no {metric} in {table}")).ratio.value).round() / 1000.0
}

/// A table in which each of `rows` stands three times.
fn thrice(header: &str, rows: &[&str]) -> String {
    rows.iter().fold(format!("{header}\n"), |table, row| table + &format!("{row}\n").repeat(3))
}

#[test]
fn every_way_of_saving_a_table_gives_the_same_figures() {
    let plain = "config,iops,utilisation\nold,3384,1.27\nnew,3758.5,1\n";
    let expected = values(plain).unwrap();
    assert_eq!(expected.iter().map(|figure| figure.2).collect::<Vec<_>>(), [3384.0, 1.27, 3758.5, 1.0]);
    for text in [
        "config;iops;utilisation\r\nold;3.384;1,27\r\nnew;3.758,5;1\r\n",
        "\u{feff}Config,IOPS,Utilization\nOLD,\"3,384\",1.27\nNew,\"3,758.5\",1",
        "Results, week 7,,\n\n,,\nconfig,iops,utilisation,\n\nold,3384,1.27,\n,,\nnew,3.7585E+03,1\n\n",
        "sep=;\nconfig ; iops ; utilisation\nold ; 3 384 ; 1,27\nnew ; 3 758,5 ; 1\n",
        "config\tmetric\tvalue\nold\tIOPS\t3384\nold\tutilisation\t1.27\nnew\tiops\t3758.5\nnew\tutilisation\t1\nnew\tpower\tn/a\n",
    ] {
        assert_eq!(values(text).as_ref(), Ok(&expected), "{text}");
    }
    let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(values(utf16), Ok(expected));
}

#[test]
fn what_is_ambiguous_is_named_with_its_line() {
    for (text, why) in [
        ("config;iops\nold;3,384\n", "line 2: `3,384` is ambiguous"),
        ("config,iops\nold,\"3,384\"\n", "line 2: `3,384` is ambiguous"),
        ("config;iops\nold;1,5\nnew;2.5\n", "line 3: `2.5` has another decimal mark"),
        ("config,iops\nold,1\nnew,1,5\n", "line 3 has more cells"),
        ("config,iops\nold,1\nnew,over 2\n", "line 3: `over 2` under `iops`"),
        ("config,iops,IOPS\nold,1,2\n", "two columns"),
        ("1,2\n3,4\n", "no header"),
    ] {
        assert!(values(text).is_err_and(|error| error.contains(why)), "{text}: {:?}", values(text));
    }
}

#[test]
fn units_and_multipliers_may_be_anywhere() {
    for table in [
        "config,throughput,latency\nold,12.5K req/s,10 ms\nnew,9500 req/s,15000 µs\n",
        "config,throughput,latency\n,req/s,ms\nold,12500,10\nnew,9.5k,0.015 s\n",
        "Load test,,\nconfig,RPS (k),latency [ms]\nold,12.5,10\nnew,9.5,15\n",
        "config;throughput;latency\nunits;[krps];(s)\nold;12,5;0,01\nnew;9,5;15 ms\n",
        "config,metric,value,unit\nold,rps,12.5,krps\nnew,rps,570000,rpm\nold,latency,10,ms\nnew,latency,15000,us\n",
    ] {
        assert_eq!([ratio(table, "throughput"), ratio(table, "latency")], [0.76, 1.5], "{table}");
    }
    assert!(gate("config,latency\nold,3 ms\nnew,3\n", GATE).unwrap_err().contains("use one unit"));
}

#[test]
fn percentages_are_against_the_baseline_however_it_is_written() {
    for (old, new) in [
        ("0%", "+62%"),
        ("0%", "62%"),
        ("100%", "+62%"),
        ("100%", "162%"),
        ("Baseline", "+62%"),
        ("1", "+62%"),
    ] {
        assert_eq!(
            ratio(&format!("config,throughput\nold,{old}\nnew,{new}\n"), "throughput"),
            1.62,
            "{old} {new}"
        );
    }
    assert_eq!(ratio("config,throughput\nold,100%\nnew,0%\n", "throughput"), 0.0);
    for table in ["config,errors\nold,0%\nnew,+8%\n", "config,evictions\nold,0%\nnew,8%\n"] {
        assert!(gate(table, GATE).unwrap_err().contains("could be none or no change"), "{table}");
    }
}

#[test]
fn summary_rows_are_left_out_and_named() {
    let table = "config,iops\nold,10\nold,12\nAverage (old),11\nnew,20\nMax,20\nSTDEV,#DIV/0!\nTotal,42\n";
    assert_eq!(values(table), values("config,iops\nold,10\nold,12\nnew,20\n"));
    assert!(contents(table).unwrap().remarks[0].ends_with("line 4, 6, 7, 8"));
    for whole in ["config,iops\nmin,1\nmax,2\n", "config,iops\nmean reversion,1\nplain,2\n"] {
        assert_eq!(values(whole).unwrap().len(), 2, "{whole}");
    }
}

#[test]
fn counts_are_divided_by_their_durations() {
    for table in [
        "config,requests,duration,errors\nold,375000,30,30\nnew,570000,60,120\n",
        "config,Total requests,duration_s,errors\nold,375k,30,30\nnew,570k,1 min,120\n",
        "config,metric,value\nold,requests,375000\nold,errors,30\nold,duration,30s\nnew,duration,60s\nnew,requests,570000\nnew,errors,120\n",
    ] {
        assert_eq!([ratio(table, "throughput"), ratio(table, "errors")], [0.76, 2.0], "{table}");
    }
}

#[test]
fn two_columns_are_never_one_metric_and_none_is_dropped_in_silence() {
    let table = "config,requests,rps,latency (p50),latency (p99),cost,,x\nold,300,10,1 ms,9 ms,$12,5,1\n";
    let metrics: Vec<_> = values(table).unwrap().into_iter().map(|(_, metric, _)| metric).collect();
    assert_eq!(metrics, ["requests", "throughput", "latency_p50", "latency_p99", "x"]);
    let remarks = contents(table).unwrap().remarks;
    assert!(remarks[0].contains("`cost` is not compared") && remarks[1].contains("column 7"), "{remarks:?}");
    assert!(contents("config,latency (ms),latency (us)\nold,1,2\n").unwrap_err().contains("two columns"));
}

#[test]
fn zero_is_a_value() {
    let policy = "[[rule]]\nmetric = 'errors'\nmax = '+10%'";
    for (old, new, expected) in [("0", "0", Pass), ("0", "300", Fail), ("0%", "8%", Fail), ("4", "0", Pass)] {
        let table = thrice("config,errors", &[&format!("old,{old}"), &format!("new,{new}")]);
        assert_eq!(verdict(&table, policy), expected, "{table}");
    }
    assert_eq!(verdict("config,errors\nold,0\nold,0\nold,0\nnew,0\nnew,0\nnew,2\n", policy), Inconclusive);
    for (rows, expected) in [
        (["old,1000,10", "new,0,"], Fail),
        (["old,0,10", "new,0,10"], Inconclusive),
        (["old,0,10", "new,1000,10"], Inconclusive),
        (["old,1000,10", "new,1000,0"], Inconclusive),
    ] {
        assert_eq!(verdict(&thrice("config,throughput,latency_p99", &rows), GATE), expected, "{rows:?}");
    }
}

#[test]
fn a_run_that_failed_keeps_a_table_from_passing() {
    let whole = thrice("config,status,throughput,latency_p99", &["old,ok,1000,10", "new,ok,1000,10"]);
    assert_eq!(verdict(&whole, GATE), Pass);
    for failed in ["new,ok,n/a,n/a", "new,,,", "new,ok,1000,", "new,ok,crashed,crashed", "new,FAILED,1000,10"]
    {
        assert_eq!(verdict(&format!("{whole}{failed}\n"), GATE), Inconclusive, "{failed}");
    }
    assert_eq!(verdict(&whole.replacen("old,", "old,ok,n/a,n/a\nold,", 1), GATE), Inconclusive);
    let one_each = "config,throughput,latency_p99\nold,1000,10\nnew,1000,10\n";
    assert_eq!(
        [verdict(one_each, GATE), verdict(one_each, &GATE.replace("min_runs = 3", ""))],
        [Inconclusive, Pass]
    );
}

#[test]
fn a_gain_under_one_condition_hides_no_loss_under_another() {
    for (column, quiet, busy) in
        [("load", "low", "high"), ("connections", "10", "1000"), ("payload", "small", "large")]
    {
        let header = format!("config,{column},throughput,latency_p99");
        let rows = [("old", quiet, 8), ("old", busy, 20), ("new", quiet, 5), ("new", busy, 32)];
        let rows = rows.map(|(side, condition, latency)| format!("{side},{condition},1000,{latency}"));
        let rows = rows.each_ref().map(String::as_str);
        assert_eq!(verdict(&thrice(&header, &rows), GATE), Fail, "{column}");
        assert_eq!(verdict(&thrice(&header, &rows[..3]), GATE), Inconclusive, "{column}");
    }
}

#[test]
fn a_route_or_host_that_one_side_lacks_is_no_pass() {
    let header = "config,route,throughput,latency_p99";
    let each_route = GATE.replace("[[rule]]", "[[rule]]\nroute = '*'");
    let rows = ["old,/a,900,10", "old,/b,100,10", "new,/a,900,10", "new,/b,0,"];
    assert_eq!(verdict(&thrice(header, &rows), &each_route), Fail);
    assert_eq!(verdict(&thrice(header, &rows[..3]), &each_route), Inconclusive);

    let row = |side, host| format!("{side},{host},1000,10\n");
    let table = |new_hosts| {
        let rows = (0..4).map(|host| row("old", host)).chain((0..new_hosts).map(|host| row("new", host)));
        format!("config,host,throughput,latency_p99\n{}", rows.collect::<String>())
    };
    assert_eq!([verdict(&table(4), GATE), verdict(&table(3), GATE)], [Pass, Inconclusive]);
}

#[test]
fn sides_that_seem_swapped_get_no_verdict() {
    for rows in [["new,500,20", "old,1000,10"], ["new,1000,10", "old,500,20"]] {
        assert_eq!(verdict(&thrice("config,throughput,latency_p99", &rows), GATE), Inconclusive);
    }
}

#[test]
fn an_absolute_limit_holds_the_candidate_alone() {
    let table =
        "config,latency (ms),errors,iops\nold,20,9%,1\nnew,10,0.05%,5\nnew,10.2,0.05%,5\nnew,9.8,0.05%,5\n";
    for (rule, expected) in [
        ("metric = 'latency'\nmax = '12000us'", Pass),
        ("metric = 'latency'\nmax = '10.1ms'", Inconclusive),
        ("metric = 'latency'\nmax = '0.008 s'", Fail),
        ("metric = 'latency'\nat_most = 12", Inconclusive),
        ("metric = 'errors'\nat_most = '0.1%'", Pass),
        ("metric = 'errors'\nmax = 0", Fail),
        ("metric = 'iops'\nat_least = 6", Fail),
        ("metric = 'iops'\nmax = '1s'", Inconclusive),
    ] {
        assert_eq!(verdict(table, &format!("[[rule]]\n{rule}")), expected, "{rule}");
    }
}

#[test]
fn a_rule_can_fail_hosts_that_depart_from_their_profile() {
    let judge = |generation, limit| {
        let table = format!(
            "config,generation,power_limit_watts,iops\nold,gen13,500,1\nnew,{generation},{limit},1\n"
        );
        verdict(&table, "[[rule]]\nmetric = 'departures'\nmax = 0")
    };
    assert_eq!(
        [judge("gen13", "0.5 kW"), judge("gen13", "700"), judge("", "700")],
        [Pass, Fail, Inconclusive]
    );
}

#[test]
fn a_misspelt_optional_rule_is_warned_of() {
    let policy = format!("{GATE}[[rule]]\nmetric = 'latency_99'\nmax = '+1%'\nrequired = false");
    let found = gate(&thrice("config,throughput,latency_p99", &["old,1,1", "new,1,1"]), &policy).unwrap();
    let mut warnings = found.candidates[0].warnings.iter().map(ToString::to_string);
    assert!(warnings.any(|warning| warning.ends_with("`latency_99`; did you mean `latency_p99`?")));
}

#[test]
fn each_load_generator_gives_throughput_errors_and_latency() {
    let vegeta_text = "Requests      [total, rate, throughput]         1000, 100.10, 75.00
        Duration      [total, attack, wait]             10s, 9.99s, 1.2ms
        Latencies     [min, mean, 50, 90, 95, 99, max]  90.4µs, 3ms, 2ms, 4ms, 5ms, 6.5ms, 1m2.5s
        Success       [ratio]                           75.00%\n";
    let vegeta_json =
        r#"{"latencies":{"total":9,"50th":2000000,"99th":6500000},"throughput":75,"success":0.75}"#;
    let k6_export = r#"{"metrics":{"http_reqs":{"rate":100},"http_req_failed":{"passes":1,"value":0.25},
        "http_req_duration":{"med":2,"p(99)":6.5,"thresholds":{}}}}"#;
    let k6_summary = r#"{"metrics":{"http_reqs":{"values":{"rate":100}},"http_req_failed":{"values":{"rate":0.25}},
        "http_req_duration":{"values":{"med":2,"p(99)":6.5}}}}"#;
    // In two seconds there are 200 requests, of which 50 fail and 3 are slow.
    let requests = (0..200u64).map(|index| (index, index % 4 == 0, if index < 3 { 6.5 } else { 2.0 }));
    let (mut k6_rows, mut vegeta_rows) =
        (String::from("metric_name,timestamp,metric_value,check\n"), String::new());
    for (index, failed, ms) in requests {
        let (second, status) = (1_796_119_200 + index / 100, if failed { 500 } else { 200 });
        k6_rows += &format!("http_reqs,{second},1,\nhttp_req_duration,{second},{ms},\n");
        k6_rows += &format!("http_req_failed,{second},{},\n", u8::from(failed));
        vegeta_rows += &format!("{second}{:09},{status},{},0,3,\n", index % 100 * 10_000_000, ms * 1e6);
    }
    for text in [vegeta_text, vegeta_json, k6_export, k6_summary, &k6_rows, &vegeta_rows] {
        let found =
            ["throughput", "errors", "latency_p50", "latency_p99"].map(|metric| value_of(text, metric));
        assert_eq!(found, [75.0, 25.0, 2.0, 6.5], "{text}");
    }
    assert_eq!(value_of(vegeta_text, "latency_max"), 62_500.0);
    assert!(contents("{\"a\":1}").unwrap_err().contains("vegeta report -type=json"));
}

#[test]
fn wrk_counts_only_good_responses_as_throughput() {
    let text = include_str!("../../../tests/fixtures/wrk.txt");
    assert_eq!(
        ["throughput", "errors", "latency_p99"].map(|metric| value_of(text, metric)),
        [6745.242, 24.995, 2.76]
    );
    assert_eq!(values(text.repeat(3)).unwrap().len(), 3 * values(text).unwrap().len());
    let cut = format!("{text}{}", text.lines().next().unwrap());
    assert!(contents(cut).unwrap_err().contains("did not finish"));
}

#[test]
fn a_power_log_is_joined_by_host_and_time() {
    let power_from = |log: &str| {
        let mut meta = Meta { started_unix_ns: 1_796_119_200_000_000_000, ..Meta::default() };
        meta.host.name = "a".into();
        let windows = vec![Window { duration_ns: 10_000_000_000, ..Window::default() }];
        let mut recording = Recording { meta, windows, ..Recording::default() };
        PowerLog::parse(log, "meter.csv")?.apply_to(&mut [&mut recording])?;
        anyhow::Ok(recording.windows[0].conditions.watts)
    };
    for log in [
        "time,watts\n1796119199,900\n1796119201,400\n1796119209,500\n1796119211,900\n",
        "Timestamp;Host;Power (kW)\n1796119201000;A;0,45\n1796119201000;b;0,9\n",
        "time,power\n2026-12-01T12:00:05+02:00,450 W\n2026-12-01T12:00:06+02:00,n/a\n",
        "time,watts\n2026-12-01 10:00:05,450\n",
    ] {
        assert_eq!(power_from(log).unwrap(), Some(450.0), "{log}");
    }
    for (log, why) in
        [("time,watts\n2026-12-01 12:00:05,450\n", "time zone"), ("time,watts\n1/12/26,450\n", "not a time")]
    {
        assert!(format!("{:#}", power_from(log).unwrap_err()).contains(why), "{log}");
    }
}
