//! The events that a job sends to its client, and their conversion to and from [`JobEvent`].

use bytes::Bytes;
use cupel_common::summary::Progress;
use cupel_common::{Error, Result};
use serde_json::Value;

use crate::generated::JobEvent;
use crate::generated::job_event::Payload;

#[derive(Clone, Debug)]
pub enum Event {
    Progress(Progress),
    Warning(String),
    /// The next rows of a query, as an Arrow IPC stream.
    Rows(Bytes),
    /// The last event. The value is the JSON of the command's result type, such as those of [`cupel_common::summary`].
    Finished(Result<Value>),
}

impl TryFrom<Event> for JobEvent {
    type Error = Error;

    fn try_from(event: Event) -> Result<Self> {
        let payload = match event {
            Event::Progress(progress) => Payload::ProgressJson(serde_json::to_vec(&progress)?),
            Event::Warning(message) => Payload::Warning(message),
            Event::Rows(ipc_stream) => Payload::Rows(ipc_stream),
            Event::Finished(result) => Payload::ResultJson(serde_json::to_vec(&result)?),
        };
        Ok(Self { payload: Some(payload) })
    }
}

impl TryFrom<JobEvent> for Event {
    type Error = Error;

    fn try_from(message: JobEvent) -> Result<Self> {
        let payload = message.payload.ok_or_else(|| Error::failed("the scheduler sent a job event with no payload"))?;
        Ok(match payload {
            Payload::ProgressJson(json) => Self::Progress(serde_json::from_slice(&json)?),
            Payload::Warning(message) => Self::Warning(message),
            Payload::Rows(ipc_stream) => Self::Rows(ipc_stream),
            Payload::ResultJson(json) => Self::Finished(serde_json::from_slice(&json)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn rows_are_sent_without_a_text_encoding() {
        let ipc_stream = Bytes::from_iter(0..=u8::MAX);
        let encoded = JobEvent::try_from(Event::Rows(ipc_stream.clone())).unwrap().encode_to_vec();
        assert!(encoded.ends_with(&ipc_stream));

        let decoded = Event::try_from(JobEvent::decode(encoded.as_slice()).unwrap()).unwrap();
        assert!(matches!(decoded, Event::Rows(rows) if rows == ipc_stream));
    }
}
