//! Reading `FROM TO:PORT`, from the command line or from a file.

use std::{
    fs::File,
    io::{self, Read},
    net::{IpAddr, SocketAddr},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use podlane_messages::predictions::{Packet, Protocol};
use podlane_policy::DomainName;

use crate::inspect::directory::Directory;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct Question {
    pub from: String,
    pub to: String,
    pub port: u16,
    pub protocol: Protocol,
}

impl Question {
    pub fn parse(from: &str, target: &str) -> Result<Self> {
        let advice = || format!("write {target:?} as TO:PORT or TO:PORT/udp");
        let (to, port) = target.trim().rsplit_once(':').with_context(advice)?;
        ensure!(!to.contains(':') || to.ends_with(']'), "write {target:?} as [ADDRESS]:PORT");
        let (port, protocol) = port.split_once('/').unwrap_or((port, "tcp"));
        let protocol = match protocol.to_lowercase().as_str() {
            "tcp" => Protocol::Tcp,
            "udp" => Protocol::Udp,
            other => bail!("the protocol {other:?} is neither tcp nor udp"),
        };
        let port = port.parse().ok().filter(|&port| port != 0).with_context(advice)?;
        Ok(Self { from: from.trim().to_owned(), to: to.to_owned(), port, protocol })
    }

    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        let read = || {
            let is_stdin = path == Path::new("-");
            let file: Box<dyn Read> =
                if is_stdin { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
            let text = io::read_to_string(file.take(MAX_FILE_BYTES + 1))?;
            ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is larger than 1 MiB");
            Self::parse_lines(&text)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse_lines(text: &str) -> Result<Vec<Self>> {
        let mut questions = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let words: Vec<_> =
                line.split_whitespace().take_while(|it| !it.starts_with('#')).collect();
            match words[..] {
                [] => {}
                [from, to] => {
                    questions
                        .push(Self::parse(from, to).with_context(|| format!("line {number}"))?);
                }
                _ => bail!("line {number}: write it as FROM TO:PORT"),
            }
        }
        ensure!(!questions.is_empty(), "it names no connection");
        Ok(questions)
    }

    /// The server's host name, if it has a dot and nothing in the cluster goes by it.
    pub fn host(&self, directory: &Directory, namespace: &str) -> Option<String> {
        let name = DomainName::parse(&self.to).ok().filter(|name| !name.is_wildcard())?.to_string();
        // An address with a mistake in it is not looked up.
        let has_top_level =
            name.rsplit_once('.').is_some_and(|(_, last)| last.contains(char::is_alphabetic));
        (has_top_level && directory.resolve(&self.to, namespace).is_err()).then_some(name)
    }

    /// The packet from one of `sources` to one of `targets`, in the first family that both ends have. A pod may reach the other family by its
    /// egress address, which only its agent knows, and then the packet has one end of each.
    pub fn packet(
        &self,
        sources: &[IpAddr],
        targets: &[IpAddr],
        directory: &Directory,
    ) -> Result<Packet> {
        let pair = |&source: &IpAddr| {
            let target = targets.iter().find(|target| target.is_ipv4() == source.is_ipv4())?;
            let destination = SocketAddr::new(*target, self.port);
            Some(Packet { source, destination, protocol: self.protocol })
        };
        let by_egress = || {
            let source = sources.iter().copied().find(|&source| directory.is_pod(source))?;
            let destination = SocketAddr::new(*targets.first()?, self.port);
            Some(Packet { source, destination, protocol: self.protocol })
        };
        let found = sources.iter().find_map(pair).or_else(by_egress);
        found.with_context(|| format!("{:?} and {:?} share no IP family", self.from, self.to))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_save_it_and_a_mistake_names_its_line() {
        let read = Question::parse_lines;
        let clean = read("a b:80\nc [fd00::1]:53/udp").unwrap();
        assert_eq!((clean[1].to.as_str(), clean[1].protocol), ("[fd00::1]", Protocol::Udp));
        let saved = "\u{feff}# ours\r\n a\tb:80/TCP \r\n\r\nc [fd00::1]:53/UDP # DNS\r\n";
        assert_eq!(read(saved).unwrap(), clean);
        for (text, cause) in [
            ("a b:80\na", "line 2: write it as FROM TO:PORT"),
            ("a b", "as TO:PORT"),
            ("a b:65536", "as TO:PORT"),
            ("a fd00::1:80", "[ADDRESS]:PORT"),
            ("a b:80/sctp", "neither tcp nor udp"),
            ("# nothing", "no connection"),
        ] {
            let error = format!("{:#}", read(text).unwrap_err());
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
