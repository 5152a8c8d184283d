//! Raw HTTP/1.1 on both ends, so that a test decides every byte and sees every byte.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};

use crate::support::TIMEOUT;

pub const CHAT: &str =
    r#"{"model":"m","stream":true,"messages":[{"role":"user","content":"hello"}]}"#;
pub const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
pub const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\" word\"}}]}\n\n";
pub const DONE: &str = "data: [DONE]\n\n";

pub fn post(path: &str, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    [
        format!(
            "POST {path} HTTP/1.1\r\nhost: client\r\n{headers}content-length: {}\r\n\r\n",
            body.as_ref().len()
        )
        .as_bytes(),
        body.as_ref(),
    ]
    .concat()
}

pub fn chat(headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    post("/v1/chat/completions", headers, body)
}

pub fn reply(status: u16, body: &str) -> String {
    format!(
        "HTTP/1.1 {status} X\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

#[derive(Debug, Default)]
pub struct Message {
    pub first_line: String,
    /// As `name: value`, with the name in lower case. Trailers come last.
    pub headers: Vec<String>,
    pub body: Vec<u8>,
    /// False if the connection closed before the body's end.
    pub whole: bool,
}

impl Message {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn status(&self) -> u16 {
        self.first_line[9..12].parse().unwrap()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

pub struct Peer(pub BufReader<TcpStream>);

impl Peer {
    fn new(stream: TcpStream) -> Self {
        stream
            .set_read_timeout(Some(TIMEOUT))
            .and_then(|()| stream.set_nodelay(true))
            .unwrap();
        Self(BufReader::new(stream))
    }

    pub fn connect(url: &str) -> Self {
        Self::new(TcpStream::connect(url.split_once("://").unwrap().1).unwrap())
    }

    /// The other side may have left, and the test says whether that is right.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let _ = self.0.get_mut().write_all(bytes.as_ref());
        self
    }

    pub fn send_chunk(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.send(
            [
                format!("{:x}\r\n", bytes.as_ref().len()).as_bytes(),
                bytes.as_ref(),
                b"\r\n",
            ]
            .concat(),
        )
    }

    pub fn send_stream(&mut self, events: &[&str]) {
        self.send(STREAM_HEAD)
            .send_chunk(events.concat())
            .send_chunk("");
    }

    fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        self.0
            .read_line(&mut line)
            .ok()
            .filter(|length| *length > 0)
            .map(|_| line.trim_end().into())
    }

    fn fields(&mut self) -> Vec<String> {
        let lines = std::iter::from_fn(|| self.line().filter(|line| !line.is_empty()));
        lines
            .map(|line| {
                line.split_once(':')
                    .map(|(name, value)| format!("{}: {}", name.to_lowercase(), value.trim()))
                    .unwrap()
            })
            .collect()
    }

    pub fn head(&mut self) -> Option<Message> {
        Some(Message {
            first_line: self.line()?,
            headers: self.fields(),
            ..Message::default()
        })
    }

    pub fn bytes(&mut self, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).ok().map(|()| bytes)
    }

    pub fn chunk(&mut self) -> Option<Vec<u8>> {
        let length = usize::from_str_radix(&self.line()?, 16).unwrap();
        self.bytes(length)
            .filter(|_| length == 0 || self.line().is_some())
    }

    pub fn body_of(&mut self, mut message: Message) -> Message {
        if message.header("transfer-encoding").is_none() {
            let body = self.bytes(
                message
                    .header("content-length")
                    .map_or(0, |length| length.parse().unwrap()),
            );
            return Message {
                whole: body.is_some(),
                body: body.unwrap_or_default(),
                ..message
            };
        }
        while let Some(chunk) = self.chunk() {
            if chunk.is_empty() {
                message.headers.extend(self.fields());
                message.whole = true;
                break;
            }
            message.body.extend(chunk);
        }
        message
    }

    pub fn message(&mut self) -> Option<Message> {
        self.head().map(|head| self.body_of(head))
    }

    pub fn exchange(&mut self, request: impl AsRef<[u8]>) -> Message {
        self.send(request).message().unwrap()
    }

    /// Waits for the other side to close; false if it never does.
    pub fn is_closed(&mut self) -> bool {
        std::io::copy(&mut self.0, &mut std::io::sink()).map_or_else(
            |error| error.kind() == std::io::ErrorKind::ConnectionReset,
            |_| true,
        )
    }
}

/// A server whose connections the test takes over one by one.
pub struct Upstream {
    pub url: String,
    pub connections: Receiver<Peer>,
}

impl Upstream {
    pub fn new() -> Self {
        let (listener, (sender, connections)) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .try_for_each(|stream| sender.send(Peer::new(stream)).map_err(drop))
        });
        Self { url, connections }
    }

    pub fn accept(&self) -> Peer {
        self.connections.recv_timeout(TIMEOUT).unwrap()
    }

    pub fn next_request(&self) -> (Peer, Message) {
        let mut peer = self.accept();
        let request = peer.message().unwrap();
        (peer, request)
    }

    /// Answers every request with `answer`, and hands the requests to the test.
    pub fn serving(
        answer: impl Fn(&Message, &mut Peer) + Clone + Send + 'static,
    ) -> (String, Receiver<Message>) {
        let (Self { url, connections }, (sender, requests)) = (Self::new(), mpsc::channel());
        std::thread::spawn(move || {
            for mut peer in connections {
                let (answer, sender) = (answer.clone(), sender.clone());
                std::thread::spawn(move || {
                    while let Some(request) = peer.message() {
                        let copy = Message {
                            first_line: request.first_line.clone(),
                            headers: request.headers.clone(),
                            body: request.body.clone(),
                            whole: true,
                        };
                        let _ = sender.send(copy);
                        answer(&request, &mut peer);
                    }
                });
            }
        });
        (url, requests)
    }

    /// A server that streams one word to whatever it is asked.
    pub fn streaming() -> String {
        Self::serving(|_, peer| peer.send_stream(&[TOKEN, DONE])).0
    }
}

/// An address on which nothing listens, for as long as the socket that holds its port lives.
pub fn refusing() -> (String, tokio::net::TcpSocket) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (format!("http://{}", socket.local_addr().unwrap()), socket)
}
