//! Uses tailgate as a library: compares two runs, and lists the cells that regressed.
//!
//! `cargo run --example gate -- baseline.parquet candidate.parquet`

use std::process::ExitCode;

use serde_json::Value;

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let json = folder.path().join("diff.json");
    let command = [
        "tailgate".into(),
        "diff".into(),
        "--json".into(),
        json.clone().into_os_string(),
    ];
    let exit = tailgate::run(command.into_iter().chain(std::env::args_os().skip(1)));
    // Bad input has been explained already, and leaves no report.
    let Ok(report) = std::fs::read(json) else {
        return Ok(exit);
    };

    let report: Value = serde_json::from_slice(&report)?;
    println!("\nverdict: {}", report["verdict"]);
    for cell in report["cells"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|cell| cell["status"] == "regressed")
    {
        println!(
            "regressed: {} {} at {}",
            cell["class"], cell["metric"], cell["quantile"]
        );
    }
    Ok(exit)
}
