//! A minimal HTTP/1.1 server that exposes its socket, because faults close it and IMDS sets its
//! TTL.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};

const SIZE_LIMIT: u64 = 1 << 20;

pub struct Request {
    pub method: String,
    pub target: String,
    /// The headers, by their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn read(stream: &TcpStream) -> Result<Self> {
        let mut reader = BufReader::new(stream.take(SIZE_LIMIT));
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            ensure!(reader.read_until(b'\n', &mut head)? > 0, "the request ends early");
        }
        let mut slots = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut slots);
        parsed.parse(&head)?;
        let mut request = Self {
            method: parsed.method.unwrap_or_default().into(),
            target: parsed.path.unwrap_or_default().into(),
            headers: (parsed.headers.iter())
                .map(|header| {
                    (header.name.to_lowercase(), String::from_utf8_lossy(header.value).into_owned())
                })
                .collect(),
            body: Vec::new(),
        };
        let length = request.header("content-length").map_or(Ok(0), str::parse)?;
        ensure!(
            reader.take(length).read_to_end(&mut request.body)? as u64 == length,
            "the body ends early"
        );
        Ok(request)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

pub struct Response {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl Response {
    pub fn new(status: u16, content_type: &str, body: impl Into<String>) -> Self {
        Self { status, headers: vec![("Content-Type", content_type.into())], body: body.into() }
    }

    pub fn send(&self, mut stream: &TcpStream) -> io::Result<()> {
        let mut message = Vec::new();
        write!(
            message,
            "HTTP/1.1 {} {}\r\n",
            self.status,
            if self.status == 200 { "OK" } else { "Error" }
        )?;
        for (name, value) in &self.headers {
            write!(message, "{name}: {value}\r\n")?;
        }
        write!(
            message,
            "Content-Length: {}\r\nConnection: close\r\n\r\n{}",
            self.body.len(),
            self.body
        )?;
        stream.write_all(&message)
    }
}
