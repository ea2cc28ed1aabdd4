//! Turning one worker's log into labelled lines or JSON, without waiting for a progress bar's newline.

use allot_core::Time;
use serde_json::json;

/// A line that grows past this is printed in pieces.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Clone)]
pub enum Form {
    /// Each line, and each redrawing of a line, starts with this label.
    Labelled(String),
    /// Each line is printed as this object with a `text` field added.
    Json(serde_json::Value),
}

pub struct LogLines {
    form: Form,
    /// The part of the current line that has been received and not yet printed.
    pending: Vec<u8>,
    /// Whether some of the present line has been printed.
    is_begun: bool,
    /// When the latest bytes were written, and when the first of `pending` were. They are set only if lines show it.
    time: Option<Time>,
    pending_since: Option<Time>,
}

impl LogLines {
    pub fn new(form: Form) -> LogLines {
        LogLines { form, pending: Vec::new(), is_begun: false, time: None, pending_since: None }
    }

    /// Gives the time of the chunks that follow.
    pub fn set_time(&mut self, at: Time) {
        self.time = Some(at);
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Consumes a chunk of the log, and returns the bytes to print now.
    pub fn take(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut printed = Vec::new();
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            if self.pending.is_empty() {
                self.pending_since = self.time;
            }
            self.pending.extend_from_slice(piece.strip_suffix(b"\n").unwrap_or(piece));
            if piece.ends_with(b"\n") {
                printed.extend(self.end_line());
            } else if self.pending.len() > LONGEST_LINE {
                printed.extend(self.flush());
            }
        }
        printed
    }

    /// Renders the unfinished line up to its last whole character.
    pub fn flush(&mut self) -> Vec<u8> {
        let last = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_cut_short = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let whole = self.pending.len() - if is_cut_short { last.len() } else { 0 };
        let piece: Vec<u8> = self.pending.drain(..whole).collect();
        if piece.is_empty() {
            return Vec::new();
        }
        self.is_begun = true;
        self.render(&piece, true)
    }

    /// Renders whatever is still pending at the end of the log.
    pub fn finish(&mut self) -> Vec<u8> {
        if self.has_pending() { self.end_line() } else { Vec::new() }
    }

    fn end_line(&mut self) -> Vec<u8> {
        let rest = std::mem::take(&mut self.pending);
        let was_begun = std::mem::take(&mut self.is_begun);
        // A labelled piece has had a newline already.
        let is_needless = was_begun && rest.is_empty() && matches!(self.form, Form::Labelled(_));
        if is_needless { Vec::new() } else { self.render(&rest, false) }
    }

    /// Other workers print in between, so every piece gets a line to itself.
    fn render(&self, text: &[u8], is_partial: bool) -> Vec<u8> {
        let time = self.pending_since.map(|at| format!("{:.3}", allot_api::status::timestamp(at)));
        match &self.form {
            Form::Labelled(label) => {
                let label = time.map_or_else(|| label.clone(), |time| format!("{time} {label}"));
                let drawings = text.split(|&byte| byte == b'\r').filter(|drawing| !drawing.is_empty());
                let drawings = drawings.collect::<Vec<_>>().join(format!("\r{label}").as_bytes());
                [label.as_bytes(), &drawings, b"\n"].concat()
            }
            Form::Json(object) => {
                let mut object = object.clone();
                object["text"] = String::from_utf8_lossy(text).into();
                if let Some(time) = time {
                    object["at"] = time.into();
                }
                if is_partial {
                    object["partial"] = json!(true);
                }
                format!("{object}\n").into_bytes()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_json_join_into_the_line_wherever_it_is_cut() {
        let line = "эпоха 🎉 ".repeat(9000);
        for size in [7, 1000, 16 << 10] {
            let mut lines = LogLines::new(Form::Json(json!({})));
            let mut printed = Vec::new();
            for (at, chunk) in format!("{line}\n").as_bytes().chunks(size).enumerate() {
                printed.extend(lines.take(chunk));
                printed.extend(if at % 100 == 1 { lines.flush() } else { Vec::new() });
            }
            let pieces = serde_json::Deserializer::from_slice(&printed).into_iter::<serde_json::Value>();
            let pieces: Vec<_> = pieces.map(Result::unwrap).collect();
            assert_eq!(String::from_iter(pieces.iter().map(|piece| piece["text"].as_str().unwrap())), line);
            assert_eq!(pieces.iter().position(|piece| piece["partial"].is_null()), Some(pieces.len() - 1));
        }
    }

    #[test]
    fn a_redrawn_bar_keeps_its_label() {
        let mut lines = LogLines::new(Form::Labelled("[1] ".to_owned()));
        assert_eq!(lines.take(b"a\r\n\r10%\r20%"), b"[1] a\n");
        assert_eq!(lines.flush(), b"[1] 10%\r[1] 20%\n");
        assert_eq!(lines.take(b"\n\n"), b"[1] \n");
    }
}
