package store

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// maxNotices bounds the undelivered webhooks of a job to one receiver, and those of the cluster.
const maxNotices = 100

const droppedNotice = "a webhook was dropped, as %d are still undelivered"

// clusterWebhook returns the one that the settings name, or nil.
func (s *State) clusterWebhook() *pb.Notify {
	if s.Settings.GetNotifyUrl() == "" {
		return nil
	}
	return &pb.Notify{Url: s.Settings.GetNotifyUrl(), On: s.notifyOn(), Format: s.Settings.NotifyFormat}
}

// notifyOn is for failures unless it is set, since every run of every job would be too much.
func (s *State) notifyOn() pb.Outcome { return cmp.Or(s.Settings.GetNotifyOn(), pb.Outcome_failure) }

// Notify queues a webhook for each of the job's notify blocks that covers the outcome, and for
// the cluster's. It commits with the result that it tells of, so none is lost.
// subject tells this result apart from the job's others.
func (c *Change) Notify(outcome pb.Outcome, subject string, body *pb.Notification) {
	for i, hook := range c.webhooks(outcome) {
		if !hook.On.Covers(outcome) {
			continue
		}
		if c.job != nil && c.undelivered(hook.Url) >= maxNotices {
			c.Log(pb.Event_job, droppedNotice, maxNotices)
			continue
		}
		notice := newNotice(hook, body, digest(c.record().Id, subject, strconv.Itoa(i)), c.now)
		notice.Body.Namespace = c.Key.Namespace
		notice.Body.Job = c.Key.Name
		c.Notices = append(c.Notices, notice)
	}
}

// webhooks returns the job's own, and the cluster's unless one of those tells the same receiver of the outcome.
func (c *Change) webhooks(outcome pb.Outcome) []*pb.Notify {
	hooks, shared := c.spec().Notify, c.state.clusterWebhook()
	if shared == nil || slices.ContainsFunc(hooks, func(own *pb.Notify) bool { return own.Url == shared.Url && own.On.Covers(outcome) }) {
		return hooks
	}
	return append(slices.Clip(hooks), shared)
}

func newNotice(hook *pb.Notify, body *pb.Notification, id string, now time.Time) *pb.Notice {
	body = proto.CloneOf(body)
	body.Id = id
	body.Time = pb.Time(now)
	return &pb.Notice{Url: hook.Url, Format: hook.Format, Body: body}
}

// HasRoomForNotices reports whether a failure that can wait may be queued now, and still leave room for those that cannot.
// One receiver that is behind does not hold up the others.
func (c *Change) HasRoomForNotices() bool {
	hooks := slices.DeleteFunc(slices.Clone(c.webhooks(pb.Outcome_failure)), func(hook *pb.Notify) bool {
		return !hook.On.Covers(pb.Outcome_failure)
	})
	return len(hooks) == 0 || slices.ContainsFunc(hooks, func(hook *pb.Notify) bool { return c.undelivered(hook.Url) < maxNotices/2 })
}

func (c *Change) undelivered(url string) (count int) {
	for _, notice := range slices.AppendSeq(slices.Clip(c.Notices), maps.Values(c.job.Notices)) {
		if notice.Url == url {
			count++
		}
	}
	return count
}

// NoticesOf returns a job's undelivered webhooks by id, or with the zero key those of the cluster.
func (s *State) NoticesOf(job JobKey) map[string]*pb.Notice {
	if job == (JobKey{}) {
		return s.Notices
	}
	if j := s.Job(job); j != nil {
		return j.Notices
	}
	return nil
}

// DropNotice deletes a webhook that has been delivered, or given up on. job is as for NoticesOf.
func (s *Store) DropNotice(job JobKey, id string) error {
	var t txn
	if job == (JobKey{}) {
		t.delete(clusterNoticeKind.key(keyParts{id: id}))
	} else {
		t.delete(job.item(noticeKind, id))
	}
	return s.commitPrepared(&t)
}

func (s *State) setClusterNotice(key *keyParts, record *pb.Notice, _ int64, _ *Delta) {
	s.Notices = withEntry(s.Notices, key.id, record)
}
