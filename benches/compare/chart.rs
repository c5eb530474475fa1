//! The bar chart of `docs/performance.md`.

use crate::rig::project_file;

const LEFT: f64 = 160.0;
const LONGEST_BAR: f64 = 400.0;
const SUBJECTS: [(&str, &str); 2] = [("Onceward", "#1f6feb"), ("nginx baseline", "#8c959f")];

/// For each load, Onceward's requests per CPU-second and the baseline's.
pub fn write(loads: &[(&str, [f64; 2])]) {
    let most = loads.iter().flat_map(|(_, rates)| *rates).fold(0.0, f64::max);
    let mut shapes = String::new();
    for (row, (load, rates)) in loads.iter().enumerate() {
        let top = 52 + row * 64;
        shapes += &format!("<text x=\"16\" y=\"{}\">{load}</text>\n", top + 28);
        for (index, (rate, (name, colour))) in rates.iter().zip(SUBJECTS).enumerate() {
            let (y, width) = (top + index * 25, (rate / most * LONGEST_BAR).round());
            shapes += &format!(
                "<rect x=\"{LEFT}\" y=\"{y}\" width=\"{width}\" height=\"21\" fill=\"{colour}\"/>\n"
            );
            shapes += &format!(
                "<text x=\"{}\" y=\"{}\">{:.0}k {name}</text>\n",
                LEFT + width + 8.0,
                y + 15,
                rate / 1000.0
            );
        }
    }
    let height = 52 + loads.len() * 64;
    let svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"720\" height=\"{height}\" font-family=\"sans-serif\" font-size=\"14\" fill=\"#1f2328\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n\
         <text x=\"16\" y=\"28\" font-weight=\"bold\">Requests per proxy CPU-second (more is better)</text>\n{shapes}</svg>\n"
    );
    std::fs::write(project_file("target/performance.svg"), svg).unwrap();
}
