//! The README's chart: time against footprint on the traces.

use std::fmt::Write;

use peers::figure;

use crate::{Results, host::PEERS};

const LEFT: f64 = 70.0;
const RIGHT: f64 = 690.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 350.0;

pub fn draw(results: &Results) -> Result<String, String> {
    let allocators: Vec<&str> = ["tensorpool"].into_iter().chain(PEERS).collect();
    let means = |table: &'static str| {
        (allocators.iter().map(|&allocator| results.get(&(table, allocator)).copied()))
            .collect::<Option<Vec<f64>>>()
            .ok_or("the chart needs the replay and footprint tables, with every allocator")
    };
    let (times, footprints) = (means("replay")?, means("footprint")?);
    let slowest = times.iter().copied().fold(1000.0, f64::max) * 2.0;
    let tallest = (footprints.iter().copied().fold(1.5, f64::max) * 4.0 + 0.5).ceil() / 4.0;
    let x = |time: f64| LEFT + (RIGHT - LEFT) * (time / 5.0).ln() / (slowest / 5.0).ln();
    let y = |footprint: f64| BOTTOM - (BOTTOM - TOP) * (footprint - 1.0) / (tallest - 1.0);

    let mut svg = String::from(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 720 410' font-family='sans-serif' font-size='13' fill='#333'>\n\
         <rect width='720' height='410' fill='#fff'/>\n\
         <text x='70' y='28' font-size='16' font-weight='bold'>Time and footprint on eight traces (lower left is better)</text>\n\
         <text x='380' y='395' text-anchor='middle'>nanoseconds to allocate and free, on 1 and 2 threads (log scale)</text>\n\
         <text transform='translate(20 200) rotate(-90)' text-anchor='middle'>peak resident ÷ peak live, one worker</text>\n",
    );
    let mut add = |line: String| writeln!(svg, "{line}").expect("a string takes any text");
    for time in
        [10.0, 30.0, 100.0, 300.0, 1000.0, 3000.0].into_iter().filter(|&time| time < slowest)
    {
        let x = x(time);
        add(format!(
            "<path d='M{x:.0} {TOP}V{BOTTOM}' stroke='#e4e4e4'/><text x='{x:.0}' y='370' text-anchor='middle'>{time}</text>"
        ));
    }
    for footprint in (4..=(tallest * 4.0) as u32).map(|quarters| f64::from(quarters) / 4.0) {
        let y = y(footprint);
        add(format!(
            "<path d='M{LEFT} {y:.0}H{RIGHT}' stroke='#e4e4e4'/><text x='62' y='{y:.0}' dy='4' text-anchor='end'>{footprint:.2}</text>"
        ));
    }
    let points: Vec<_> =
        times.iter().zip(&footprints).map(|(&time, &size)| (x(time), y(size))).collect();
    let mut labels: Vec<(f64, f64)> = Vec::new();
    for (index, name) in allocators.iter().enumerate() {
        let (x, y) = points[index];
        let crowded = labels
            .iter()
            .any(|&(left, top)| (left - x).abs() < 150.0 && (top - (y - 11.0)).abs() < 15.0);
        let covers =
            |&(left, top): &(f64, f64)| (left - x).abs() < 75.0 && (1.0..30.0).contains(&(y - top));
        let label_y = if crowded || points.iter().any(covers) { y + 21.0 } else { y - 11.0 };
        labels.push((x, label_y));
        let style = if index == 0 { "fill='#c2410c' font-weight='bold'" } else { "fill='#475569'" };
        add(format!(
            "<g {style}><circle cx='{x:.0}' cy='{y:.0}' r='6'/><text x='{x:.0}' y='{label_y:.0}' text-anchor='middle'>{name}: {} ns, {:.2}</text></g>",
            figure(times[index]),
            footprints[index]
        ));
    }
    Ok(svg + "</svg>\n")
}
