package store

import (
	"strconv"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// maxNotices bounds a job's undelivered webhooks.
const maxNotices = 100

// Notify queues a webhook for each of the job's notify blocks that covers the
// outcome. It commits with the result that it tells of, so none is lost.
// subject tells this result apart from the job's others.
func (c *Change) Notify(outcome pb.Outcome, subject string, body *pb.Notification) {
	for i, hook := range c.spec().Notify {
		if !hook.On.Covers(outcome) {
			continue
		}
		if c.job != nil && c.undelivered() >= maxNotices {
			c.Log(pb.Event_job, "a webhook was dropped, as %d are still undelivered", maxNotices)
			continue
		}

		b := proto.CloneOf(body)
		b.Id = digest(c.record().Id, subject, strconv.Itoa(i))
		b.Time = pb.Time(c.now)
		b.Namespace = c.Key.Namespace
		b.Job = c.Key.Name
		c.Notices = append(c.Notices, &pb.Notice{Url: hook.Url, Body: b})
	}
}

// HasRoomForNotices reports whether a webhook that can wait may be queued now, and still leave room for those that cannot.
func (c *Change) HasRoomForNotices() bool { return c.undelivered() < maxNotices/2 }

func (c *Change) undelivered() int { return len(c.job.Notices) + len(c.Notices) }

// DropNotice deletes a webhook that has been delivered, or given up on.
func (s *Store) DropNotice(job JobKey, id string) error {
	var t txn
	t.delete(job.item(noticeKind, id))
	return s.commitPrepared(&t)
}
